#!/bin/bash
# Stands in for `systemctl [--no-block] restart|reload UNIT...` on a test host, which has no systemd.
# It runs the commands of the real unit, with that unit's user and environment.
set -euo pipefail
[[ $1 != --no-block ]] || shift
verb=$1
shift

values() { sed -n "s/%p/$unit/; s/%H/$HOSTNAME/; s/^$1=-\?//p" "$file"; }

for unit in "$@"; do (
    file=/usr/lib/systemd/system/$unit.service
    [[ -e $file ]] || file=/opt/agentenv-host/systemd/$unit.service
    set -a +u
    eval "$(values Environment | sed 's/^/export /')"
    for path in $(values EnvironmentFile); do
        [[ ! -e $path ]] || . "$path"
    done
    case $verb in
        restart)
            [[ ! -e /run/$unit.main ]] # no test restarts one that runs
            user=$(values User)
            setsid setpriv --reuid="${user:-root}" --regid="${user:-root}" --init-groups \
                bash -c "exec $(values ExecStart)" </dev/null >>"/var/log/$unit.service.log" 2>&1 &
            echo $! >"/run/$unit.main"
            ;;
        reload) MAINPID=$(<"/run/$unit.main") bash -ec "$(values ExecReload)" </dev/null ;;
        *) exit 2 ;;
    esac
) done
