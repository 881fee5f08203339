# Runs in the guest until the file "stop" appears. It starts the jobs 1.cmd, 2.cmd
# and so on as they appear, and each writes N.out and then N.status.
cd "$SHARE" || exit
exec {never}<> <(:) # A timed-out read of this descriptor sleeps without a fork, which is slow under emulation.
: >ready
for ((n = 1; ; n++)); do
  until [[ -e $n.cmd ]]; do
    if [[ -e stop ]]; then
      dmesg --level=emerg,alert,crit,err
      exit 0
    fi
    read -rt 0.02 -u "$never"
  done
  { (. "./$n.cmd") >"$n.out" 2>&1; echo $? >"$n.status"; } &
done
