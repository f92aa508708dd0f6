// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The table of CPUs, nodes and PCI devices. It only reads PCI state, and wakes no device. */
#include <linux/cpu.h>
#include <linux/iommu.h>
#include <linux/memory.h>
#include <linux/pci.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "berth.h"

#define MAX_DEVICES 8192
#define PCI_PATIENCE (5 * HZ)

static atomic64_t generation = ATOMIC64_INIT(1);
static DEFINE_MUTEX(table_lock);
static struct berth_table *mapped; /* written under table_lock */
static atomic64_t last_asked, last_served; /* requests for a fresh table */
static DECLARE_WAIT_QUEUE_HEAD(serving);
static enum cpuhp_state cpu_state;

static size_t table_bytes(size_t devices)
{
	return sizeof(struct berth_table) + nr_cpu_ids * sizeof(struct berth_table_cpu) +
	       nr_node_ids * sizeof(struct berth_table_node) +
	       round_up(nr_node_ids * nr_node_ids, sizeof(u64)) +
	       devices * sizeof(struct berth_table_device);
}

size_t berth_topology_capacity(void)
{
	return PAGE_ALIGN(table_bytes(MAX_DEVICES));
}

/* Adds a record to the array, which must be the table's last. */
static void *append(struct berth_table *table, struct berth_table_array *array, size_t stride)
{
	if (!array->count++) {
		table->bytes = round_up(table->bytes, sizeof(u64));
		array->offset = table->bytes;
		array->stride = stride;
	}
	table->bytes += stride;
	return (char *)table + table->bytes - stride;
}

static void read_cpus(struct berth_table *table)
{
	unsigned int id;

	for_each_online_cpu(id) {
		struct berth_table_cpu *cpu = append(table, &table->cpus, sizeof(*cpu));

		cpu->id = id;
		cpu->node = cpu_to_node(id);
		cpu->core = cpumask_first(topology_sibling_cpumask(id));
		cpu->package = cpumask_first(topology_core_cpumask(id));
	}
}

static void read_nodes(struct berth_table *table)
{
	struct berth_table_node *nodes = (void *)table + table->bytes;
	unsigned int from, to;
	int id, i;

	for_each_online_node(id) {
		struct berth_table_node *node = append(table, &table->nodes, sizeof(*node));

		node->id = id;
		for (i = 0; i < MAX_NR_ZONES; i++) {
			struct zone *zone = &NODE_DATA(id)->node_zones[i];

			node->memory_bytes += zone_managed_pages(zone) * PAGE_SIZE;
			node->free_bytes += zone_page_state(zone, NR_FREE_PAGES) * PAGE_SIZE;
		}
	}
	for (from = 0; from < table->nodes.count; from++)
		for (to = 0; to < table->nodes.count; to++)
			*(u8 *)append(table, &table->distances, 1) =
				node_distance(nodes[from].id, nodes[to].id);
}

static u64 address_of(struct pci_dev *pci)
{
	return (u64)(u32)pci_domain_nr(pci->bus) << 16 | pci_dev_id(pci);
}

/* As in sysfs, which also looks through the host bridge under a VMD. */
static u64 parent_of(struct pci_dev *pci)
{
	struct device *parent = pci->dev.parent;

	while (parent && !dev_is_pci(parent))
		parent = parent->parent;
	return parent ? address_of(to_pci_dev(parent)) : BERTH_TABLE_NO_PARENT;
}

static u32 speed_mts(unsigned int speed)
{
	static const u32 mts[] = { 2500, 5000, 8000, 16000, 32000, 64000 };

	return speed - PCIE_SPEED_2_5GT < ARRAY_SIZE(mts) ? mts[speed - PCIE_SPEED_2_5GT] : 0;
}

/* A device that is powered down reads as all ones. */
static void read_link(struct pci_dev *pci, struct berth_table_device *device)
{
	unsigned int width;
	u16 status;

	if (pcie_capability_read_word(pci, PCI_EXP_LNKSTA, &status) || status == U16_MAX)
		return;
	width = pcie_get_width_cap(pci);
	device->max_link_mts = speed_mts(pcie_get_speed_cap(pci));
	device->max_link_width = width <= PCIE_LNK_X32 ? width : 0;
	device->link_mts = speed_mts(PCIE_SPEED_2_5GT - 1 + (status & PCI_EXP_LNKSTA_CLS));
	device->link_width = (status & PCI_EXP_LNKSTA_NLW) >> PCI_EXP_LNKSTA_NLW_SHIFT;
}

static s32 read_acs(struct pci_dev *pci)
{
	u16 control;

	if (!pci->acs_cap)
		return 0;
	if (pci_read_config_word(pci, pci->acs_cap + PCI_ACS_CTRL, &control) || control == U16_MAX)
		return -1;
	return control;
}

static u8 read_iommu(struct pci_dev *pci)
{
	struct iommu_domain *domain;
	unsigned int type = ~0U;

	if (!device_iommu_mapped(&pci->dev))
		return BERTH_TABLE_IOMMU_NONE;
#ifdef CONFIG_IOMMU_API
	/* No lock within a module's reach keeps VFIO from freeing the domain now. */
	domain = iommu_get_domain_for_dev(&pci->dev);
	if (domain)
		get_kernel_nofault(type, &domain->type);
	if (type == IOMMU_DOMAIN_IDENTITY)
		return BERTH_TABLE_IOMMU_PASSTHROUGH;
	if (type == IOMMU_DOMAIN_BLOCKED)
		return BERTH_TABLE_IOMMU_BLOCKED;
	if (type != ~0U && (type & __IOMMU_DOMAIN_PAGING))
		return BERTH_TABLE_IOMMU_TRANSLATED;
#endif
	return BERTH_TABLE_IOMMU_UNKNOWN;
}

static void read_devices(struct berth_table *table, unsigned int room)
{
	struct pci_dev *pci = NULL;

	for_each_pci_dev(pci) {
		struct berth_table_device *device;

		if (table->devices.count == room) {
			table->flags |= BERTH_TABLE_INCOMPLETE;
			pci_dev_put(pci);
			break;
		}
		device = append(table, &table->devices, sizeof(*device));
		device->address = address_of(pci);
		device->parent = parent_of(pci);
		device->node = dev_to_node(&pci->dev);
		device->class_code = pci->class;
		device->vendor = pci->vendor;
		device->device = pci->device;
		device->acs_control = read_acs(pci);
		device->iommu = read_iommu(pci);
		if (pci_is_pcie(pci))
			read_link(pci, device);
		cond_resched();
	}
}

static struct berth_table *build(unsigned int devices)
{
	struct berth_table *table = kvzalloc(table_bytes(devices), GFP_KERNEL);

	if (!table)
		return NULL;
	table->bytes = sizeof(*table);
	/* First, so that a change during the rest leaves a higher one behind. */
	cpus_read_lock();
	table->generation = atomic64_read(&generation);
	read_cpus(table);
	read_nodes(table);
	cpus_read_unlock();
	if (devices) {
		pci_lock_rescan_remove();
		read_devices(table, devices);
		pci_unlock_rescan_remove();
	}
	return table;
}

/* The barriers pair with those of a reader that checks the sequence before and after. */
static void publish(struct berth_table *table)
{
	u64 sequence = mapped->sequence;

	table->sequence = sequence + 1;
	WRITE_ONCE(mapped->sequence, sequence + 1);
	smp_wmb(); /* odd before the contents change */
	memcpy(mapped, table, table->bytes);
	smp_wmb(); /* and even only after */
	WRITE_ONCE(mapped->sequence, sequence + 2);
}

static void refresh(struct work_struct *work)
{
	s64 asked = atomic64_read(&last_asked);
	struct berth_table *table = build(MAX_DEVICES);

	if (!table) {
		schedule_delayed_work(to_delayed_work(work), HZ);
		return;
	}
	mutex_lock(&table_lock);
	publish(table);
	atomic64_set(&last_served, asked);
	mutex_unlock(&table_lock);
	wake_up_all(&serving);
	kvfree(table);
}

static DECLARE_DELAYED_WORK(refreshing, refresh);

/*
 * Removing a GPU that is in use holds the PCI core's lock for as long as its driver
 * likes, and no signal ends a wait for that. So only the work waits for it.
 */
static bool await_refresh(void)
{
	s64 asked = atomic64_inc_return(&last_asked);

	schedule_delayed_work(&refreshing, 0);
	return wait_event_killable_timeout(serving, atomic64_read(&last_served) >= asked,
					   PCI_PATIENCE) > 0;
}

struct berth_table *berth_topology_read(bool with_pci)
{
	struct berth_table *table;

	if (!with_pci || !await_refresh()) {
		table = build(0);
		if (table && with_pci)
			table->flags |= BERTH_TABLE_INCOMPLETE;
		return table;
	}
	mutex_lock(&table_lock);
	table = kvmalloc(mapped->bytes, GFP_KERNEL);
	if (table)
		memcpy(table, mapped, mapped->bytes);
	mutex_unlock(&table_lock);
	return table;
}

int berth_topology_mmap(struct file *file, struct vm_area_struct *vma)
{
	if (vma->vm_flags & (VM_WRITE | VM_EXEC))
		return -EPERM;
	vm_flags_clear(vma, VM_MAYWRITE | VM_MAYEXEC);
	return remap_vmalloc_range(vma, mapped, vma->vm_pgoff);
}

/* Callers hold the hotplug locks that build() takes. */
static void note_change(void)
{
	atomic64_inc(&generation);
	schedule_delayed_work(&refreshing, 0);
}

static int cpu_changed(unsigned int cpu)
{
	note_change();
	return 0;
}

static int pci_changed(struct notifier_block *block, unsigned long action, void *device)
{
	if (action == BUS_NOTIFY_ADD_DEVICE || action == BUS_NOTIFY_REMOVED_DEVICE)
		note_change();
	return NOTIFY_DONE;
}

static int memory_changed(struct notifier_block *block, unsigned long action, void *change)
{
	if (action == MEM_ONLINE || action == MEM_OFFLINE)
		note_change();
	return NOTIFY_DONE;
}

static struct notifier_block pci_watcher = { .notifier_call = pci_changed };
static struct notifier_block memory_watcher = { .notifier_call = memory_changed };

int __init berth_topology_init(void)
{
	int ret;

	mapped = vmalloc_user(berth_topology_capacity());
	if (!mapped)
		return -ENOMEM;
	ret = cpuhp_setup_state_nocalls(CPUHP_AP_ONLINE_DYN, "berth:online", cpu_changed,
					cpu_changed);
	if (ret < 0)
		goto free;
	cpu_state = ret;
	ret = bus_register_notifier(&pci_bus_type, &pci_watcher);
	if (ret)
		goto unwatch_cpus;
	ret = register_memory_notifier(&memory_watcher);
	if (ret)
		goto unwatch_pci;
	schedule_delayed_work(&refreshing, 0);
	flush_delayed_work(&refreshing);
	return 0;

unwatch_pci:
	bus_unregister_notifier(&pci_bus_type, &pci_watcher);
unwatch_cpus:
	cpuhp_remove_state_nocalls(cpu_state);
	cancel_delayed_work_sync(&refreshing);
free:
	vfree(mapped);
	return ret;
}

void berth_topology_exit(void)
{
	unregister_memory_notifier(&memory_watcher);
	bus_unregister_notifier(&pci_bus_type, &pci_watcher);
	cpuhp_remove_state_nocalls(cpu_state);
	cancel_delayed_work_sync(&refreshing);
	vfree(mapped);
}
