# shellcheck shell=bash
# The container's side of the benchmark's part `work`. It runs in the image workbench, and work.go reads its output.
#
#   work.sh small|full STEP...
#
# The steps run below /fast, which is a tmpfs, and then below /work. The two paths have the same length, so that files which
# contain their own path, such as Python's bytecode, get the same size.
set -euo pipefail
size=$1 steps=("${@:2}")
inputs=/fast/inputs

# Each step takes a directory of inputs, and makes a directory in the current one. `remove` deletes the result of `copy`.
step_unpack() { tar -xf "$1/small.tar"; }
step_clone() { git -c init.defaultBranch=main clone --quiet "$1/repository.bundle" cloned; }
step_copy() { cp -a unpacked copied; }
step_remove() { rm -r copied; }

step_pip() {
	python3 -m pip install --quiet --no-index --ignore-installed --disable-pip-version-check --no-warn-script-location \
		--root-user-action ignore --prefix python "$1"/wheels/*.whl
}

step_npm() {
	cp -r "$1/project" node
	(cd node && npm ci --offline --no-audit --no-fund --no-update-notifier --loglevel error >/dev/null)
}

step_cc() {
	cp -r "$1/c" built
	local sources=(built/*.c)
	make --silent CFLAGS='-O1 -w' LDLIBS=-lz "${sources[@]%.c}"
}

# run_steps DIR INPUTS LABEL prints the microseconds of each step. The tools' caches and temporary files are in DIR too.
run_steps() {
	local step began
	export HOME=$1/home TMPDIR=$1/tmp
	mkdir -p "$HOME" "$TMPDIR" "$1/results"
	cd "$1/results"
	for step in "${steps[@]}"; do
		began=${EPOCHREALTIME/./}
		"step_$step" "$2"
		echo "$3 $step $((${EPOCHREALTIME/./} - began))"
	done
}

mkdir -p $inputs/{warm-up,timed}
cp -r /usr/local/share/bench/small/. /host/warm-up/. $inputs/warm-up
cp -r "/usr/local/share/bench/$size/." /host/timed/. $inputs/timed

# Without a warm-up, the tmpfs would be charged with loading the tools from the image, which would lower every ratio.
run_steps /fast/warm-up $inputs/warm-up warm-up
# The tmpfs goes first, so that no write-back runs beside it.
run_steps /fast $inputs/timed tmpfs
find . -type f -printf 'file %P %s\n' >/fast/listing
cat /fast/listing

echo ready
read -r
run_steps /work $inputs/timed work
