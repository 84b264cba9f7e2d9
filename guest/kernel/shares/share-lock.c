// SPDX-License-Identifier: GPL-2.0
/*
 * File locks that hold against the host and other guests. See share.h.
 *
 * This kernel decides between its own processes, as for any filesystem. The server holds the union of their locks on
 * the host, and knows no owners. It never waits for a lock, so a blocked process asks again after a pause. That leaves
 * no request open, and a guest that waits can be frozen and saved.
 */
#include "fuse_i.h"

#include <linux/pagemap.h>
#include <linux/sched/signal.h>

#define SHARE_MAX_PAUSE		(HZ / 10)
/* A mapping waits this long for another kernel's lock or write to end. */
#define SHARE_LEASE_WAIT	(2 * HZ)

static int set_on_host(struct inode *inode, u32 kind, int type, loff_t start, loff_t end)
{
	struct fuse_lk_in in = { .lk = { .start = start, .end = end, .type = type }, .lk_flags = kind };

	return share_call(inode, FUSE_SETLK, &in, sizeof(in), NULL, 0);
}

static u32 kind_of(struct file_lock *fl)
{
	return fl->c.flc_flags & FL_FLOCK ? FUSE_LK_FLOCK : 0;
}

/* A mapping lease is a write lock on every byte, so the host need not hear of the byte locks under it. */
static bool covered_by_lease(struct inode *inode, u32 kind)
{
	return kind != FUSE_LK_FLOCK && get_fuse_inode(inode)->share.leased;
}

/* Returns the type of this kernel's locks at pos, and lowers *last to where that is known to hold. */
static int type_at(struct inode *inode, u32 kind, loff_t pos, loff_t *last)
{
	struct file_lock_context *ctx = locks_inode_context(inode);
	struct file_lock *fl;
	int type = F_UNLCK;

	if (!ctx)
		return type;
	spin_lock(&ctx->flc_lock);
	for_each_file_lock(fl, kind == FUSE_LK_FLOCK ? &ctx->flc_flock : &ctx->flc_posix) {
		if (fl->fl_start > pos) {
			*last = min(*last, fl->fl_start - 1);
		} else if (fl->fl_end >= pos) {
			type = fl->c.flc_type;
			*last = min(*last, fl->fl_end);
		}
	}
	spin_unlock(&ctx->flc_lock);
	return type;
}

/*
 * Tells the host which parts of a range nobody here has locked, and with locks_too also which parts are locked. If an
 * unlock fails, the host keeps more than is locked here until the file is forgotten, which is safe.
 */
static int sync_range(struct inode *inode, u32 kind, loff_t pos, loff_t end, bool locks_too)
{
	int err = 0;

	for (;;) {
		loff_t last = end;
		int type = type_at(inode, kind, pos, &last);

		if (type == F_UNLCK || locks_too)
			err = set_on_host(inode, kind, type, pos, last) ?: err;
		if (last == end)
			return err;
		pos = last + 1;
	}
}

/* Applies a request to this kernel's locks, with some flags set and others cleared. */
static int lock_here(struct inode *inode, struct file_lock *fl, unsigned int set, unsigned int clear)
{
	unsigned int flags = fl->c.flc_flags;
	int err;

	fl->c.flc_flags = (flags | set) & ~clear;
	err = locks_lock_inode_wait(inode, fl);
	fl->c.flc_flags = flags;
	return err;
}

static int unlock(struct inode *inode, struct file_lock *fl)
{
	struct share_inode *si = &get_fuse_inode(inode)->share;
	loff_t start = fl->fl_start, end = fl->fl_end;
	unsigned char type = fl->c.flc_type;
	int err;

	mutex_lock(&si->mutex);
	fl->c.flc_type = F_UNLCK;
	err = lock_here(inode, fl, FL_EXISTS, FL_SLEEP);
	fl->c.flc_type = type;
	if (!err && !covered_by_lease(inode, kind_of(fl))) {
		share_flush_mappings(get_fuse_conn(inode));
		sync_range(inode, kind_of(fl), start, end, false);
	}
	mutex_unlock(&si->mutex);
	return err == -ENOENT ? 0 : err;
}

/*
 * Makes all that was changed before a lock was granted visible here: in the locked file, and in the other files that
 * the lock may guard. The server has sent its notices ahead of the grant, and the barrier waits until they are handled.
 */
static void catch_up(struct inode *inode)
{
	struct fuse_conn *fc = get_fuse_conn(inode);

	share_call(inode, FUSE_SHARE_BARRIER, NULL, 0, NULL, 0);
	/* What the server cannot watch is cached for a second. */
	WRITE_ONCE(fc->share.distrust_until, get_jiffies_64() + HZ + 1);
	down_read(&fc->killsb);
	fuse_reverse_inval_inode(fc, get_node_id(inode), 0, 0);
	up_read(&fc->killsb);
	share_reload_mappings(fc);
}

/* Takes a lock here and on the host, or in neither place. *asked says whether the answer is the host's. */
static int try_lock(struct inode *inode, struct file_lock *fl, bool *asked)
{
	struct share_inode *si = &get_fuse_inode(inode)->share;
	loff_t start = fl->fl_start, end = fl->fl_end;
	u32 kind = kind_of(fl);
	int err;

	mutex_lock(&si->mutex);
	err = lock_here(inode, fl, FL_ACCESS, FL_SLEEP);
	*asked = !err && !covered_by_lease(inode, kind);
	if (*asked) {
		/* A read lock may replace a write lock, and so let another kernel in. */
		if (lock_is_read(fl))
			share_flush_mappings(get_fuse_conn(inode));
		err = set_on_host(inode, kind, fl->c.flc_type, start, end);
	}
	if (!err) {
		err = lock_here(inode, fl, 0, FL_SLEEP);
		if (err && *asked)
			sync_range(inode, kind, start, end, true);
	}
	mutex_unlock(&si->mutex);
	return err;
}

static int lock(struct inode *inode, struct file_lock *fl)
{
	long pause = 1;
	bool asked;
	int err;

	while ((err = try_lock(inode, fl, &asked)) == -EAGAIN) {
		/* A flock that cannot change its type is lost, so two holders who both upgrade do not block each other. */
		if (kind_of(fl) == FUSE_LK_FLOCK)
			unlock(inode, fl);
		if (!(fl->c.flc_flags & FL_SLEEP))
			return err;
		if (asked) {
			schedule_timeout_interruptible(pause);
			pause = min(pause + 1, (long)SHARE_MAX_PAUSE);
			err = signal_pending(current) ? -ERESTARTSYS : 0;
		} else {
			err = lock_here(inode, fl, FL_ACCESS, 0);
		}
		if (err)
			return err;
	}
	/* Whoever takes a lease holds mmap_lock, and so leaves its barrier to the first lock under it. */
	if (!err && (atomic_xchg(&get_fuse_inode(inode)->share.behind, 0) || asked))
		catch_up(inode);
	return err;
}

static int test_lock(struct file *file, struct file_lock *fl)
{
	struct fuse_lk_in in = { .lk = { .start = fl->fl_start, .end = fl->fl_end, .type = fl->c.flc_type } };
	struct fuse_lk_out out;
	int err;

	posix_test_lock(file, fl);
	if (!lock_is_unlock(fl) || in.lk.type == F_UNLCK || covered_by_lease(file_inode(file), 0))
		return 0;
	err = share_call(file_inode(file), FUSE_GETLK, &in, sizeof(in), &out, sizeof(out));
	if (err || out.lk.type == F_UNLCK)
		return err;
	fl->c.flc_type = out.lk.type;
	fl->fl_start = out.lk.start;
	fl->fl_end = out.lk.end;
	/* As for a holder in another PID namespace, or for an open file's lock. */
	fl->c.flc_pid = (s32)out.lk.pid < 0 ? -1 : 0;
	fl->c.flc_flags &= ~FL_OFDLCK;
	return 0;
}

int share_lock(struct file *file, int cmd, struct file_lock *fl)
{
	if (cmd == F_CANCELLK)
		return 0;
	if (cmd == F_GETLK)
		return test_lock(file, fl);
	return lock_is_unlock(fl) ? unlock(file_inode(file), fl) : lock(file_inode(file), fl);
}

int share_dir_flock(struct file *file, int cmd, struct file_lock *fl)
{
	return share_is_live(file_inode(file)) ? share_lock(file, cmd, fl) : locks_lock_file_wait(file, fl);
}

/* Makes this kernel the only one that has the file mapped for writing. */
int share_take_lease(struct inode *inode)
{
	struct share_inode *si = &get_fuse_inode(inode)->share;
	struct xarray *leased = &get_fuse_conn(inode)->share.leased;
	unsigned long deadline = jiffies + SHARE_LEASE_WAIT;
	int err = 0;

	for (;;) {
		mutex_lock(&si->mutex);
		if (!si->leased) {
			err = xa_reserve(leased, get_node_id(inode), GFP_KERNEL) ?:
			      set_on_host(inode, SHARE_LK_MAPPING, F_WRLCK, 0, OFFSET_MAX);
			if (err) {
				xa_release(leased, get_node_id(inode));
			} else {
				xa_store(leased, get_node_id(inode), inode, GFP_KERNEL);
				si->leased = true;
				atomic_set(&si->behind, 1);
				fuse_invalidate_attr(inode);
				invalidate_inode_pages2(inode->i_mapping);
			}
		} else {
			err = 0;
		}
		mutex_unlock(&si->mutex);
		if (err != -EAGAIN || time_after(jiffies, deadline) || fatal_signal_pending(current))
			return err;
		schedule_timeout_killable(SHARE_MAX_PAUSE);
	}
}

/* Ends the lease, unless the file has been mapped again meanwhile or the host has no room for the locks under it. */
void share_drop_lease(struct inode *inode)
{
	struct share_inode *si = &get_fuse_inode(inode)->share;

	mutex_lock(&si->mutex);
	if (si->leased && !atomic_read(&si->mappings)) {
		share_flush_mappings(get_fuse_conn(inode));
		if (!sync_range(inode, 0, 0, OFFSET_MAX, true)) {
			set_on_host(inode, SHARE_LK_MAPPING, F_UNLCK, 0, OFFSET_MAX);
			xa_erase(&get_fuse_conn(inode)->share.leased, get_node_id(inode));
			si->leased = false;
		}
	}
	mutex_unlock(&si->mutex);
}
