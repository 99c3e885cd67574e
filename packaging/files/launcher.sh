#!/bin/sh
exec /usr/lib/nodepw-agent/bin/python -I -S -B /usr/lib/nodepw-agent/start.py /usr/bin/nodepw-agent "$@"
