# shellcheck shell=bash
# supervise COMMAND [ARG...] runs a command as if in the foreground, and sets child_status. Signals go to the caller's
# function "signal_child SIGNAL PID". While it waits, bash also reaps every orphan that it inherits.
supervise() {
	local child signal interrupted=1
	# A background command would otherwise ignore these two signals and read /dev/null.
	(trap - INT QUIT; "$@") <&0 &
	child=$!
	for signal in HUP INT QUIT TERM; do
		# shellcheck disable=SC2064 # the signal and the child are meant to be expanded now
		trap "interrupted=1; typed_at_terminal $signal || signal_child $signal $child 2>/dev/null || true" "$signal"
	done
	while [ $interrupted = 1 ]; do
		interrupted=0 child_status=0
		# shellcheck disable=SC2034 # the result
		wait "$child" 2>/dev/null || child_status=$?
	done
	trap '' HUP INT QUIT TERM
}

# The terminal sends these signals to the whole process group, so the command has already received them.
typed_at_terminal() { [[ -t 0 && ($1 == INT || $1 == QUIT) ]]; }
