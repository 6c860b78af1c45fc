#!/bin/sh
# Usage: check_ptxas.sh error|warning COMMAND...
# Runs an nvcc command, and reports if ptxas spilled registers, serialised wgmma or ignored setmaxnreg.
# ptxas only mentions these in passing, and each can halve a kernel's speed. Only Hopper's code is held to
# this, as users choose the other architectures.
severity=$1
shift
report=$("$@" 2>&1)
status=$?
faults=$(printf '%s\n' "$report" | awk '/Compiling entry function/ { other = !/sm_90a/ } !(other && /spill/)' |
  grep -B1 -E 'Potential Performance Loss|setmaxnreg.*ignored| [1-9][0-9]* bytes spill')
printf '%s\n' "$report" | grep -vE '^ptxas info|bytes stack frame|^$'
if [ -n "$faults" ]; then
  printf '%s: a kernel would run slowly:\n%s\n' "$severity" "$faults"
  [ "$severity" = warning ] || exit 1
fi
exit $status
