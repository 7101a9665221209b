# Finishes the code interpreter's image. Runs inside it after base.sh, with the wheels and the server in /tmp/files.

# Cleared of the variables of the host that runs the build, which may configure pip.
clean() { env --ignore-environment PATH=/usr/local/bin:/usr/bin HOME=/root "$@"; }

clean pip install --quiet --no-index --no-deps --ignore-installed --no-compile --no-cache-dir --root-user-action=ignore \
    /tmp/files/wheels/*.whl
clean pip check
clean python3 -m bash_kernel.install --prefix=/usr/local
site=$(clean python3 -c 'import site; print(site.getsitepackages()[0])')
cp -r /tmp/files/code_interpreter "$site"
# The archive clamps later times to the start of the build, which would make all the bytecode stale.
find "$site" -name '*.py' -exec touch --date=2020-01-01 {} +
clean python3 -m compileall -q -x /tests/ "$site"
clean python3 -c 'import matplotlib.font_manager' # which lists the fonts, once
rm -r /tmp/files

cat >/usr/local/bin/start-code-interpreter <<'END'
#!/bin/bash
# Starts the server unless it is running, and returns once it listens. It is started again whenever it ends.
set -eu
[ "$(id -u)" = 0 ] || exec sudo --set-home --preserve-env "$0"

log=/var/log/code-interpreter.log ended=/run/code-interpreter.ended
rm -f $ended
setsid flock --nonblock /run/code-interpreter.lock \
    sh -c "while :; do python3 -P -m code_interpreter; touch $ended; sleep 1; done" </dev/null >>$log 2>&1 &
until { : </dev/tcp/127.0.0.1/49999; } 2>/dev/null; do
    if [ -e $ended ]; then
        tail -n 20 $log >&2
        exit 1
    fi
    sleep 1
done
END
chmod 755 /usr/local/bin/start-code-interpreter
