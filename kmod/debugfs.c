// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The admin's view, in debugfs. It is for people, and is not ABI. */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/string_helpers.h>

#include "berth.h"

static struct dentry *folder;

/* Users choose these, so they must not end a field or a line, or reach the terminal. */
static void show_text(struct seq_file *out, const char *label, const char *text)
{
	seq_printf(out, " %s=", label);
	seq_escape_str(out, text, ESCAPE_HEX | ESCAPE_NAP | ESCAPE_APPEND, " \\");
}

static void show_address(struct seq_file *out, const char *label, u64 address)
{
	if (address == BERTH_TABLE_NO_PARENT)
		seq_printf(out, "%snone", label);
	else
		seq_printf(out, "%s%04llx:%02llx:%02llx.%llx", label, address >> 16,
			   PCI_BUS_NUM(address), PCI_SLOT(address), PCI_FUNC(address));
}

static void show_device(struct seq_file *out, const struct berth_table_device *device)
{
	static const char *const modes[] = { "none", "passthrough", "translated", "blocked",
					     "unknown" };

	show_address(out, "pci ", device->address);
	show_address(out, " parent=", device->parent);
	seq_printf(out, " class=%06x node=%d link=%ux%u max_link=%ux%u acs=%04x iommu=%s\n",
		   device->class_code, device->node, device->link_mts, device->link_width,
		   device->max_link_mts, device->max_link_width, (u16)device->acs_control,
		   modes[device->iommu]);
}

static int topology_show(struct seq_file *out, void *unused)
{
	struct berth_table *table = berth_topology_read(true);
	const struct berth_table_device *devices;
	const struct berth_table_node *nodes;
	const struct berth_table_cpu *cpus;
	const u8 *distance;
	unsigned int i, j;

	if (!table)
		return -ENOMEM;
	cpus = (void *)table + table->cpus.offset;
	nodes = (void *)table + table->nodes.offset;
	distance = (void *)table + table->distances.offset;
	devices = (void *)table + table->devices.offset;

	seq_printf(out, "generation %llu\n", table->generation);
	for (i = 0; i < table->cpus.count; i++)
		seq_printf(out, "cpu %u node=%d core=%u package=%u\n", cpus[i].id, cpus[i].node,
			   cpus[i].core, cpus[i].package);
	for (i = 0; i < table->nodes.count; i++) {
		seq_printf(out, "node %u bytes=%llu free=%llu", nodes[i].id, nodes[i].memory_bytes,
			   nodes[i].free_bytes);
		for (j = 0; j < table->nodes.count; j++)
			seq_printf(out, "%s%u", j ? "," : " distances=", *distance++);
		seq_putc(out, '\n');
	}
	for (i = 0; i < table->devices.count; i++)
		show_device(out, &devices[i]);
	kvfree(table);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(topology);

static noinline_for_stack u64 show_region(struct seq_file *out, struct berth_region *region)
{
	struct berth_ioc_region info;

	berth_region_describe(region, &info);
	seq_printf(out, "region %llu uid=%u bytes=%llu pinned=%llu tag=%#x", info.id, info.uid,
		   info.bytes, info.pinned_bytes, info.tag);
	show_text(out, "name", info.name);
	seq_printf(out, "%s%s%s%s\n", info.state & BERTH_STATE_NAMED ? "" : " unnamed",
		   info.state & BERTH_STATE_KEYED ? " keyed" : "",
		   info.state & BERTH_STATE_PUBLISHED ? " published" : "",
		   info.state & BERTH_STATE_PERSISTENT ? " persistent" : "");
	return info.id;
}

static noinline_for_stack void show_holders(struct seq_file *out, struct berth_region *region)
{
	struct berth_ioc_holder info = {};

	while (!berth_holder_describe(region, info.id, &info)) {
		seq_printf(out, "  holder %llu pid=%d uid=%u", info.id, info.pid, info.uid);
		show_text(out, "command", info.command);
		show_text(out, "cgroup", info.cgroup);
		seq_printf(out, "%s%s%s\n", info.state & BERTH_HOLDING_WRITABLE ? "" : " read-only",
			   info.state & BERTH_HOLDING_LEFT ? " left" : "",
			   info.state & BERTH_HOLDING_DIED ? " died" : "");
	}
}

static int regions_show(struct seq_file *out, void *unused)
{
	struct berth_region *region;
	u64 id = 0;

	while (!IS_ERR(region = berth_region_select(id, NULL, true, true))) {
		id = show_region(out, region);
		show_holders(out, region);
		berth_region_put(region);
	}
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(regions);

static int counters_show(struct seq_file *out, void *unused)
{
	struct berth_counters now;

	mutex_lock(&berth_lock);
	now = berth_counters;
	mutex_unlock(&berth_lock);
	seq_printf(out, "regions %llu\nholders %llu\naccounts %llu\n", now.regions, now.holders,
		   now.accounts);
	seq_printf(out, "pinned_bytes %llu\npersistent_bytes %llu\n", now.pinned_bytes,
		   now.persistent_bytes);
	seq_printf(out, "created %llu\nopened %llu\ndeaths %llu\nexpired %llu\nrefusals %llu\n",
		   now.created, now.opened, now.deaths, now.expired, now.refusals);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(counters);

void __init berth_debugfs_init(void)
{
	folder = debugfs_create_dir("berth", NULL);
	debugfs_create_file("topology", 0400, folder, NULL, &topology_fops);
	debugfs_create_file("regions", 0400, folder, NULL, &regions_fops);
	debugfs_create_file("counters", 0400, folder, NULL, &counters_fops);
}

void berth_debugfs_exit(void)
{
	debugfs_remove_recursive(folder);
}
