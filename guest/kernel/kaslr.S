/* SPDX-License-Identifier: GPL-2.0 */
/*
 * This is appended to arch/x86/platform/pvh/head.S, and becomes the kernel's entry point.
 *
 * On x86 it is the decompressor that moves the kernel to a random address, and a kernel that is booted directly has
 * none. This does that part of its work: it picks an offset, and adds it to each absolute address in the kernel. The
 * kernel stays where the VMM has put it in physical memory. The code that follows already copes with a difference
 * between where the kernel is and where it was linked.
 *
 * It runs in 32-bit mode with no paging and no stack, and must keep %ebx for pvh_start_xen.
 */
	__HEAD
	.code32
SYM_CODE_START_LOCAL(pvh_start_random)
	UNWIND_HINT_END_OF_STACK
	cld
	movl %ebx, %ebp

	/* A random number: the time stamp, mixed with RDRAND if the CPU has it. */
	rdtsc
	movl %eax, %edi
	movl $1, %eax
	cpuid
	btl $30, %ecx
	jnc 2f
	movl $10, %ecx
1:	rdrand %eax
	jc 3f
	loop 1b
3:	xorl %eax, %edi
2:	movl %ebp, %ebx

	/* The offset, in %edx, is a number of large pages that keeps the kernel's end inside its mapping. */
	movl $KERNEL_IMAGE_SIZE, %ecx
	subl $_pa(_end), %ecx
	shrl $PMD_SHIFT, %ecx
	movl %edi, %eax
	xorl %edx, %edx
	divl %ecx
	shll $PMD_SHIFT, %edx

	/*
	 * The table has three lists, each after a zero. An entry is the low half of a virtual address, which differs
	 * from the physical address in its top bit.
	 */
	movl $_pa(relocations + 4), %esi
.Ladd64:
	lodsl
	testl %eax, %eax
	jz .Lsubtract32
	btrl $31, %eax
	addl %edx, (%eax)
	adcl $0, 4(%eax)
	jmp .Ladd64
.Lsubtract32:
	lodsl
	testl %eax, %eax
	jz .Ladd32
	btrl $31, %eax
	subl %edx, (%eax)
	jmp .Lsubtract32
.Ladd32:
	lodsl
	testl %eax, %eax
	jz pvh_start_xen
	btrl $31, %eax
	addl %edx, (%eax)
	jmp .Ladd32
SYM_CODE_END(pvh_start_random)

/* guest/kernel/build finds the table by the text before it, and fills it once the kernel is linked. */
	.section ".init.data", "aw"
	.balign 4
	.ascii "kaslr.S's table:"
SYM_DATA_LOCAL(relocations, .fill 1 << 20, 1, 0)
