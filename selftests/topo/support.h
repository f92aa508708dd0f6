/* SPDX-License-Identifier: MIT */
/* Small hosts written in line, and plans of them. Include it after test.h. */
#ifndef BERTH_TEST_TOPO_SUPPORT_H
#define BERTH_TEST_TOPO_SUPPORT_H

#include <stdarg.h>

/* A device is known by its bus number, and a GPU's rank is its dev. */
#define NCCL(body) "<system version='1'>" body "</system>"
#define RCCL(body) "<system version='2'>" body "</system>"
#define NODE(id, model, body) "<cpu numaid='" #id "' " model ">" body "</cpu>"
#define X86(vendor, family, model) \
	"arch='x86_64' vendor='" vendor "' familyid='" #family "' modelid='" #model "'"
#define INTEL X86("GenuineIntel", 6, 85)
#define MILAN X86("AuthenticAMD", 175, 1)
#define ARM "arch='arm64'"
#define PCI(bus, more, body) "<pci busid='0000:" #bus ":00.0' " more ">" body "</pci>"
#define LANES(width) "link_speed='16 GT/s' link_width='" #width "'"
#define SWITCH(bus, body) PCI(bus, LANES(16), body)
#define GPU_WITH(bus, dev, more, links) \
	PCI(bus, LANES(16), "<gpu dev='" #dev "' rank='" #dev "' " more ">" links "</gpu>")
#define GPU(bus, dev, links) GPU_WITH(bus, dev, "sm='80' gcn='908' gdr='1'", links)
#define NET(dev, more) "<net name='n" #dev "' dev='" #dev "' " more "/>"
#define PORT(dev) NET(dev, "speed='200000' gdr='1' guid='" #dev "'")
#define ADAPTER(bus, nets) PCI(bus, LANES(16), "<nic>" nets "</nic>")
#define NIC(bus, dev) ADAPTER(bus, PORT(dev))
#define LINK(tag, bus, count, class) \
	"<" tag " target='0000:" #bus ":00.0' count='" #count "' tclass='" class "'/>"
#define NVLINK(bus, count) LINK("nvlink", bus, count, "0x030200")
#define NVSWITCH(count) LINK("nvlink", ff, count, "0x068000")
#define XGMI(bus, count) LINK("xgmi", bus, count, "0x038000")

static struct berth_wiring *wiring;
static struct berth_wiring_info host = { .size = sizeof(host) };
static struct berth_plan *plan;
static struct berth_plan_info plan_info = { .size = sizeof(plan_info) };
static struct berth_plan_opts plan_opts = { .size = sizeof(plan_opts) };

static inline int open_wiring(const struct berth_topo *topo, const struct berth_wiring_opts *opts)
{
	berth_plan_close(plan);
	berth_wiring_close(wiring);
	plan = NULL;
	wiring = NULL;
	return berth_wiring_open(topo, opts, &wiring) ?: berth_wiring_get_info(wiring, &host);
}

static inline int open_texts(const char *const *texts)
{
	return open_wiring(NULL,
			   &(struct berth_wiring_opts){ .size = sizeof(struct berth_wiring_opts),
							.texts = texts });
}

static inline int open_text(const char *text)
{
	return open_texts((const char *[]){ text, NULL });
}

static inline int open_file(const struct berth_topo *topo, const char *path)
{
	return open_wiring(topo,
			   &(struct berth_wiring_opts){ .size = sizeof(struct berth_wiring_opts),
							.files = (const char *[]){ path, NULL } });
}

static inline int replan(void)
{
	berth_plan_close(plan);
	plan = NULL;
	return berth_plan_create(wiring, &plan_opts, &plan)
		       ?: berth_plan_get_info(plan, &plan_info);
}

static inline int plan_text(const char *text)
{
	return open_text(text) ?: replan();
}

/* Plans again with a variable set, for that once. */
static inline int replan_with(const char *variable, const char *value)
{
	int ret;

	setenv(variable, value, 1);
	ret = replan();
	unsetenv(variable);
	return ret;
}

static inline int gpu(int number)
{
	return host.gpu_parts[number];
}

static inline int nic(int place)
{
	return host.nic_parts[place];
}

static inline struct berth_part_info part(int index)
{
	struct berth_part_info info = { .size = sizeof(info), .number = -1 };

	berth_wiring_part(wiring, index, &info);
	return info;
}

static inline struct berth_route_info route(int from, int to)
{
	struct berth_route_info info = { .size = sizeof(info), .reach = -1 };

	berth_plan_route(plan, from, to, &info);
	return info;
}

/* As "PIX 24", with " in" and " out" for GPUDirect. */
static inline const char *route_text(int from, int to)
{
	struct berth_route_info info = route(from, to);
	static char text[64];

	snprintf(text, sizeof(text), "%s %g%s%s", berth_plan_reach_name(plan, info.reach),
		 info.bandwidth, info.flags & BERTH_GDR_RECEIVE ? " in" : "",
		 info.flags & BERTH_GDR_SEND ? " out" : "");
	return text;
}

#define CHECK_SAME(expected, text)                                                                 \
	(!strcmp(expected, text) ? (void)0                                                         \
				 : (fprintf(stderr, "# %s:%d:%s:\"%s\" is not \"%s\"\n", __FILE__, \
					    __LINE__, _metadata->name, text, expected),            \
				    give_up(_metadata)))
#define CHECK_ROUTE(expected, from, to) CHECK_SAME(expected, route_text(from, to))

/* For hosts that a test generates. */
static char built[1 << 20];
static size_t built_length;

__attribute__((format(printf, 1, 2))) static inline void build(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	built_length += vsnprintf(built + built_length, sizeof(built) - built_length, format, args);
	va_end(args);
}

#endif
