// SPDX-License-Identifier: GPL-2.0
/*
 * This is appended to mm/page_reporting.c.
 *
 * Free pages are reported in passes two seconds apart, which takes half a minute for a VM that has just booted. A
 * template saved before that leaves the work to each of its clones. A write to
 * /sys/module/page_reporting/parameters/now runs the passes that are due without the pauses.
 */
static int report_now(const char *value, const struct kernel_param *param)
{
	struct page_reporting_dev_info *device;
	int passes = 1000;

	mutex_lock(&page_reporting_mutex);
	device = rcu_dereference_protected(pr_dev_info, lockdep_is_held(&page_reporting_mutex));
	while (device && passes-- && atomic_read(&device->state) != PAGE_REPORTING_IDLE) {
		flush_delayed_work(&device->work);
		cond_resched();
	}
	mutex_unlock(&page_reporting_mutex);
	return 0;
}

module_param_call(now, report_now, NULL, NULL, 0200);
