#!/bin/sh
# shellcheck shell=dash disable=SC2030,SC2031,SC2094,SC2329
# nodepw-agent with its own Python: this script, then a tar.gz that it unpacks once.
#
# A "tree" is one version's unpacked files, and a "place" is a directory that holds trees.
# - A tree is unpacked under a temporary name, and renamed once it is on disk. Deleting one starts
#   with its interpreter. So a tree that has its name and its interpreter was complete.
# - An empty directory in the tree is named after the checksum of its files. A tree that no longer
#   has that checksum is unpacked again.
# - Other versions are deleted only after this one has run.
# - A start that changes a place holds the place's lock. A running program holds a shared lock on
#   its tree's start.py, so that an upgrade does not delete the tree under it.
# - The program inherits this shell's environment. So outside subshells, only variables named
#   nodepw_* are assigned.
# - `render` reads the tree's name and the architecture from the first 4 KiB of this file.

nodepw_tree=@TREE@
nodepw_architecture=@ARCHITECTURE@
nodepw_loader=@LOADER@
nodepw_kib_needed=@KIB_NEEDED@
nodepw_payload_start=@PAYLOAD_START@
# A unit's PATH may lack these directories, or be nonsense.
nodepw_path=/usr/bin:/bin${PATH:+:$PATH}
nodepw_complaints=
nodepw_newline='
'

# each_place COMMAND [ARG...]: call COMMAND PLACE [ARG...] for each place, until one call succeeds.
each_place() {
    nodepw_command=$1
    shift
    if [ -n "${NODEPW_AGENT_UNPACK_DIR:-}" ]; then
        "$nodepw_command" "$NODEPW_AGENT_UNPACK_DIR/nodepw-agent-bundle" "$@"
    elif [ -O / ]; then
        # None is inside a store's directory, which may be a small disk or a mount that hangs.
        "$nodepw_command" /var/lib/nodepw-agent-bundle "$@" ||
            "$nodepw_command" /usr/local/lib/nodepw-agent-bundle "$@" ||
            "$nodepw_command" /opt/nodepw-agent-bundle "$@" ||
            "$nodepw_command" /run/nodepw-agent-bundle "$@"
    else
        "$nodepw_command" "${XDG_CACHE_HOME:-${HOME:-}/.cache}/nodepw-agent-bundle" "$@" || {
            [ -n "${XDG_RUNTIME_DIR:-}" ] &&
                "$nodepw_command" "$XDG_RUNTIME_DIR/nodepw-agent-bundle" "$@"
        }
    fi
}

refuse() {
    printf '%s\n' "$1" >&2
    exit 1
}

# Print a directory's real path, if only root and this user can replace what is in it.
# Ends the shell when it refuses, so it is for use in $(...).
trusted() {
    CDPATH='' cd -P -- "$1" || exit 1
    user=0 directory=$PWD
    set -- /
    while [ -n "$directory" ]; do
        set -- "$@" "$directory"
        directory=${directory%/*}
    done
    listing=$(PATH=$nodepw_path stat -c '%u:%a' -- "$@") || exit 1
    for entry in $listing; do
        owner=${entry%:*} mode=0${entry#*:}
        [ "$owner" = 0 ] || [ ! -O "$1" ] || user=$owner
        [ "$owner" = 0 ] || [ "$owner" = "$user" ] || refuse "$1 belongs to another user"
        # In a sticky directory such as /tmp, others can add entries but not replace ours.
        [ $((mode & 022)) = 0 ] || [ $((mode & 01000)) != 0 ] ||
            refuse "$1 can be written by other users"
        shift
    done
    printf '%s\n' "$PWD"
}

# Refuses at the top of a path: "." is no directory to a user who may not search it.
parent_of() {
    [ "$1" != . ] && [ "$1" != / ] || refuse "the working directory cannot be read"
    dirname -- "$1"
}

# Whether the path, or the nearest directory above it that exists, is known to be on a local disk.
# An overlay or a loop device is not: on live and immutable hosts, they usually lie in RAM.
is_on_disk() {
    path=$1
    while [ ! -d "$path" ]; do path=$(parent_of "$path") || return 1; done
    case $(stat -f -c %T -- "$path") in
    ext* | xfs | btrfs | f2fs | zfs) ;;
    *) return 1 ;;
    esac
    device=$(stat -L -c %d -- "$path") || return 1
    major=$((device >> 8 & 0xfff)) minor=$((device & 0xff | device >> 12 & 0xfff00))
    case $(readlink "/sys/dev/block/$major:$minor") in
    */block/loop* | */block/ram* | */block/zram*) return 1 ;;
    esac
}

# Also false on a mount that forbids execution.
is_runnable() {
    [ -x "$1/bin/python" ] && [ -s "$1/bin/python" ] && [ -s "$1/start.py" ]
}

checksum_of() (
    export PATH="$nodepw_path" LC_ALL=C
    cd "$1" && find . -type f -exec cksum {} + | sort | cksum | tr ' ' -
) 2>/dev/null

is_whole() {
    is_runnable "$1" && [ -d "$1/cksum-$(checksum_of "$1")" ]
}

# Returns only if the tree is damaged.
start_program() {
    exec 8>&-
    nodepw_command_name=${1:-}
    set -- "$nodepw_home/bin/python" -I -S -B "$nodepw_home/start.py" "$0" "$@"
    if [ "$nodepw_command_name" != ensure ]; then
        is_whole "$nodepw_home" && exec "$@"
        return 1
    fi
    # The checksum would double the hook's time. The hook can be run twice, so it is tried first.
    trap : TERM # The unit's `timeout` signals the program too, and must wait for its end.
    "$@" && exit
    nodepw_status=$?
    trap - TERM
    is_whole "$nodepw_home" && exit "$nodepw_status"
    return 1
}

run_from() {
    is_runnable "$1/$nodepw_tree" || return 1
    nodepw_home=$(trusted "$1/$nodepw_tree" 2>/dev/null) || return 1
    shift
    {
        # It may have been cleared out while we waited for the lock.
        PATH=$nodepw_path flock -s 9 && is_runnable "$nodepw_home" && start_program "$@"
    } 9<"$nodepw_home/start.py"
}

make_directory() (
    [ ! -d "$1" ] || exit 0
    parent=$(parent_of "$1") && make_directory "$parent" && parent=$(trusted "$parent") || exit 1
    # Another start may have made it just now.
    complaint=$(mkdir -- "$parent/${1##*/}" 2>&1) || [ -d "$1" ] || refuse "$complaint"
)

prepare_place() {
    make_directory "$1" && place=$(trusted "$1") || exit 1
    if [ ! -O "$place" ] || [ -k "$place" ]; then refuse "$place is not private to this user"; fi
    # Nobody else may open the locks, or they could hold up a start.
    chmod 700 "$place" && true >>"$place/lock" && chmod 700 "$place/lock"
}

flush() {
    # Before coreutils 8.24, sync can only flush everything.
    if sync -f /dev/null 2>/dev/null; then sync -f "$1"; else sync; fi
}

# Delete from the locked place what cannot run: what an interrupted start left, and a damaged tree.
clear_broken() {
    rm -rf "$place/new"
    for tree in "$place"/nodepw-agent-*; do
        [ -d "$tree" ] || continue
        if [ "$tree" = "$place/$nodepw_tree" ]; then is_whole "$tree"; else is_runnable "$tree"; fi ||
            rm -rf "$tree"
    done
}

# Delete from the locked place the other versions too, unless they are running.
clear_others() {
    clear_broken
    for tree in "$place"/nodepw-agent-*; do
        [ -d "$tree" ] && [ "$tree" != "$place/$nodepw_tree" ] || continue
        flock -n "$tree/start.py" rm -f "$tree/bin/python" && flush "$tree" && rm -rf "$tree"
    done
}

# Clear out a place unless it is busy. Always fails, so that each_place goes on to the next one.
tidy() {
    [ ! -d "$1" ] || (prepare_place "$1" && { flock -n 8 && clear_others; } 8>>"$place/lock")
    return 1
}

beside_others() {
    set -- "$place"/nodepw-agent-*
    [ ! -d "$1" ] || printf ' beside %s, which stays until this version has run' "${1##*/}"
}

check_place() {
    # The agent and its password need room too, so the disk is never filled to the brim.
    # A file system that has no size, such as ramfs, reports no blocks at all.
    free=$(stat -f -c '%b == 0 ? nodepw_kib_needed : %a * %S / 1024' "$place") || return 1
    # shellcheck disable=SC2004
    [ $(($free)) -ge "$nodepw_kib_needed" ] ||
        refuse "less than $((nodepw_kib_needed / 1024)) MiB is free$(beside_others)"
    # prepare_place made the lock file executable, so this fails only on a noexec mount.
    [ -x "$place/lock" ] || refuse "the mount does not allow execution"
}

try_program() {
    said=$("$1/bin/python" -I -S -B "$1/start.py" "$0" --version 2>&1) && return
    printf 'the program does not run: %s\n' "${said##*"$nodepw_newline"}" >&2
    return 1
}

extract() {
    tree=$place/new/$nodepw_tree
    mkdir "$place/new" &&
        tail -c "+$nodepw_payload_start" <"$0" | tar -xzmf - --no-same-owner -C "$place/new" &&
        try_program "$tree" &&
        mkdir "$tree/cksum-$(checksum_of "$tree")" &&
        flush "$place/new" &&
        mv -T "$tree" "$place/$nodepw_tree"
}

# unpack_into PLACE, whose lock file is open as descriptor 8.
unpack_into() {
    place=$1
    flock 8 || return 1
    # Another start may have done the work while we waited for the lock.
    ! is_whole "$place/$nodepw_tree" || return 0
    clear_broken
    check_place || return 1
    extract || { rm -rf "$place/new"; return 1; }
    # The tree is whole either way; should the rename be lost, the next start unpacks again.
    rmdir "$place/new"
    flush "$place"
    clear_others
    each_place tidy 2>/dev/null
    return 0
}

# Run a function in a subshell with a known PATH and umask. If it fails, $nodepw_said says why.
step() {
    nodepw_said=$(
        export PATH="$nodepw_path"
        unset GZIP TAR_OPTIONS
        umask 022
        "$@" </dev/null 2>&1
    ) && return
    nodepw_said=${nodepw_said%%"$nodepw_newline"*}
    return 1
}

unpack_and_run() {
    nodepw_place=$1
    shift
    if step prepare_place "$nodepw_place" && nodepw_real=$(trusted "$nodepw_place"); then
        # The place stays locked until the tree is, so that no other version clears the tree out.
        {
            step unpack_into "$nodepw_real" && step trusted "$nodepw_real/$nodepw_tree" &&
                nodepw_said="the tree cannot be locked, or does not stay whole" && run_from "$nodepw_real" "$@"
        } 8>>"$nodepw_real/lock"
    fi
    nodepw_complaints="$nodepw_complaints$nodepw_newline  $nodepw_place: $nodepw_said"
    return 1
}

unpack_on_disk() {
    step is_on_disk "$1" && unpack_and_run "$@"
}

unpack_elsewhere() {
    ! step is_on_disk "$1" && unpack_and_run "$@"
}

check_host() {
    [ -e "$nodepw_loader" ] || refuse "this file is for $nodepw_architecture Linux with glibc, and \
this $(uname -m) host has no $nodepw_loader. Use the file for this host, or the wheel."
    [ -f "$0" ] || refuse "cannot run from a pipe. Save the file, then run it."
    for tool in flock gzip tar; do
        command -v "$tool" >/dev/null || refuse "$tool is not installed. Install it, or use a package."
    done
}

check_payload() {
    tail -c "+$nodepw_payload_start" <"$0" | gzip -t 2>/dev/null ||
        refuse "$0 is damaged or cut short. Fetch it again, and check it against SHA256SUMS."
}

each_place run_from "$@"
step check_host || refuse "nodepw-agent: $nodepw_said"
# A tree in RAM takes memory, and has to be unpacked again at each boot.
each_place unpack_on_disk "$@"
each_place unpack_elsewhere "$@"
step check_payload || refuse "nodepw-agent: $nodepw_said"
refuse "nodepw-agent: found no place to unpack into.$nodepw_complaints
Fix one of these, or name another directory in NODEPW_AGENT_UNPACK_DIR."
