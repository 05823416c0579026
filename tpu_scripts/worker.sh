#!/usr/bin/env bash
# Runs on a worker, where the other scripts send it over ssh. Every action is safe to repeat,
# because gcloud repeats a command whose connection drops.
# shellcheck disable=SC2329  # The actions are called by name.

set -eo pipefail
shopt -s dotglob nullglob
case $1 in idle | resolve | install | status | start | stop | abort | logs) ;;
  *) echo "worker.sh is run on the workers by the other scripts; see their --help"; exit 2 ;;
esac

UV_VERSION=0.14.0
# The images have Ubuntu 22.04's Python 3.10, which is too old. uv fetches this one.
PYTHON_VERSION=3.14
mkdir -p ~/.robertax
cd ~/.robertax
export VIRTUAL_ENV=$PWD/venv PATH=$PWD/venv/bin:$PATH

reply() { trap - EXIT; echo "robertax-reply $HOSTNAME $1"; exit; }
trap 'reply failed' EXIT

# The job holds this lock. Unlike a process id, it cannot outlive the job or a reboot.
running() { ! flock -sn lock true; }
holds() { [ "$(cat "$1" 2> /dev/null)" = "$2" ]; }

unpack() {
  if [ "$(cksum < ~/"robertax-$1.tar" | tr ' ' -)" != "$2" ]; then
    echo "$1.tar did not arrive whole. Is gcloud's key loaded? ssh-add ~/.ssh/google_compute_engine" >&2
    exit 1
  fi
  rm -rf "$1"
  mkdir "$1"
  tar -xf ~/"robertax-$1.tar" -C "$1"
}

uv() { "uv-$UV_VERSION/bin/uv" "$@"; }

get_uv() {
  exec 8> install.lock
  flock 8
  [ -x "uv-$UV_VERSION/bin/uv" ] || python3 -m pip install --quiet --upgrade --target "uv-$UV_VERSION" "uv==$UV_VERSION" >&2
}

same_versions() { diff <(sort build/requirements.txt) <(uv pip freeze --quiet | grep -v '^robertax[ =]' | sort) >&2; }

action_idle() {
  if running; then reply busy; fi
  rm -f stopped
}

action_resolve() {
  get_uv
  unpack wheel "$1"
  uv venv --quiet --clear --python "$PYTHON_VERSION" wheel/venv
  printf '%s\n' wheel/*.whl 'jax[tpu]' |
    uv pip compile - --python wheel/venv --no-header --no-annotate --no-emit-package robertax --color never
}

action_install() {
  get_uv
  if running; then reply busy; fi
  rm -rf installed venv
  unpack build "$1"
  uv venv --quiet --python "$PYTHON_VERSION" venv
  uv pip install --quiet --no-deps --compile-bytecode -r build/requirements.txt build/*.whl
  uv pip check --quiet
  same_versions
  # Without this, systemd removes the job's semaphores and shared memory when the last ssh session ends.
  loginctl enable-linger >&2 || true
  echo "$1" > installed
}

action_status() {
  if running; then
    if holds attempt "$1"; then reply running; else reply busy; fi
  fi
  if [ -e stopped ]; then reply stopped; fi
  if holds attempt "$1"; then reply "$(cat code 2> /dev/null || echo lost)"; fi
  if holds installed "$2" && same_versions; then reply idle; fi
  reply bare
}

job() {
  echo $$ > group
  mapfile -d '' words < job/command
  (
    echo "$BASHPID" > pid
    # A stop that came before there was a process to signal.
    if [ -e stopped ]; then exit 75; fi
    cd work && PYTHONUNBUFFERED=1 exec env "${words[@]}"
  )
  echo $? > code
}

action_start() {
  if holds attempt "$1"; then return; fi
  exec 9> lock
  flock -w 2 9 || reply busy
  if [ -e stopped ]; then reply stopped; fi
  unpack job "$2"
  # Files that were sent again replace their old copies. What earlier jobs wrote stays.
  mkdir -p work
  for file in job/files/*; do
    rm -rf "work/${file##*/}"
    mv "$file" work
  done
  rm -f code pid group
  if [ -e log ]; then cat log >> earlier.log; fi
  echo "$1" > attempt
  # In a session of its own, so that it outlives the connection.
  setsid -f bash -c "$(declare -f job); job" < /dev/null > log 2>&1
}

action_abort() {
  if running; then kill -KILL -- "-$(cat group)"; fi
}

action_stop() {
  touch stopped
  if running; then kill -TERM "$(cat pid)" || true; fi
  flock -sw 300 lock true || action_abort
}

action_logs() {
  local follow=()
  trap - EXIT
  if [ -n "$2" ] && running; then follow=(-f -s 0.2 --pid="$(cat group)"); fi
  if [ -e log ]; then tail -n "$1" "${follow[@]}" log | sed -u "s/^/$HOSTNAME: /"; fi
  exit
}

"action_$1" "${@:2}"
reply ok
