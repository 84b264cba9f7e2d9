# shellcheck shell=bash disable=SC2154 # scripts/lib.sh sets the variables
# Builds the inputs of scripts/critest. Each critest_* function prints a directory in the cache.

# critest_program holds upstream's critest.
critest_program() {
	local inputs
	inputs=$(cat "$checkout"/test/tools/cri/go.{mod,sum})
	cached critest "$inputs" build_critest
}

build_critest() {
	use_go
	say "compiling critest"
	go test -C "$checkout/test/tools/cri" -c -vet=off -buildvcs=false -ldflags '-s -w' -o "$PWD/critest" sigs.k8s.io/cri-tools/cmd/critest
}

# critest_base holds layer.tar, the first layer of every stand-in image.
critest_base() { cached critest-base "" build_critest_base; }

# Unlike the static busybox, this build's shell finds applets on PATH. They are hard links, so a test can mask a single applet.
build_critest_base() {
	local applet libraries loader
	debian_unpack "$host_arch" package download busybox libc6
	libraries=$(echo package/usr/lib/*-linux-gnu)
	loader=$(echo "$libraries"/ld-linux-*)
	umask 022
	mkdir -p tree/{bin,dev,etc,home,lib,lib64,proc,root,sys,tmp,var/run}
	chmod 1777 tree/tmp
	cp "$loader" "$libraries"/lib{c.so.6,resolv.so.2} tree/lib/
	ln -s "../lib/${loader##*/}" tree/lib64/
	cp package/usr/bin/busybox tree/bin/
	for applet in $("$loader" --library-path "$libraries" tree/bin/busybox --list); do
		[ "$applet" = busybox ] || ln tree/bin/busybox "tree/bin/$applet"
	done
	# Debian leaves these two applets out.
	printf '#!/bin/sh\nexec cat /proc/sysvipc/shm\n' >tree/bin/ipcs
	printf '#!/bin/sh\nexec pidof "$@"\n' >tree/bin/pgrep
	chmod +x tree/bin/{ipcs,pgrep}
	gcc -Os -s -static -o tree/bin/nonewprivs -x c - <<-'C'
		#include <stdio.h>
		#include <unistd.h>
		int main(void) { printf("Effective uid: %d\n", geteuid()); }
	C
	chmod u+s tree/bin/nonewprivs
	printf '%s\n' root:x:0:0::/root:/bin/sh www-data:x:33:33::/home:/bin/false nobody:x:65534:65534::/home:/bin/false >tree/etc/passwd
	printf '%s\n' root:x:0: www-data:x:33: nogroup:x:65534: >tree/etc/group
	tar -C tree --sort=name --owner=0 --group=0 --numeric-owner -cf layer.tar .
	rm -rf package tree
}
