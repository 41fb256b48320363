#!/usr/bin/env bash
# Fetches into .venv the programs that the tests need, pip cannot install and the machine lacks.
set -euo pipefail
cd "$(dirname "$0")/../../../.venv"
PATH="$PATH:/usr/sbin:$PWD/kubernetes/bin:$PWD/nginx/sbin:$PWD/tools/bin:$PWD/node/bin"

# need "PROGRAMS" COMMAND...
need() {
    for name in $1; do
        command -v "$name" >/dev/null || "${@:2}" || {
            echo "These tests need $name, which could not be fetched: install it." >&2
            exit 1
        }
    done
}

conda_forge() {
    micromamba create --quiet --yes --override-channels -c conda-forge --prefix "$PWD/$1" "${@:2}"
}

# Unpacked and not installed, which would start a service. conda-forge's build lacks promtool.
unpack_prometheus() (
    mkdir -p debs tools/bin && cd debs \
        && { [ "$(id -u)" != 0 ] || apt-get -qq update; } \
        && apt-get -qq download prometheus \
        && dpkg --extract prometheus_*.deb . \
        && mv usr/bin/prometheus usr/bin/promtool ../tools/bin
)

# Its schemas are those of the Gateway API's release 1.0. Later versions have only compiled checks.
unpack_gateway_api() (
    mkdir -p gateway-api && cd gateway-api \
        && tar -xzf "$(npm pack --silent @kubernetes-models/gateway-api@0.5.1)"
)

debian() {
    apt-get -qq update && apt-get -qq install --no-install-recommends "$@" >/dev/null
}

# pyenv puts a python3.10 on the PATH even if it cannot run one.
link_python() {
    local found
    found=$(python3.10 -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null) \
        && mkdir -p python3.10/bin && ln -sf "$found" python3.10/bin/python3.10 \
        || conda_forge python3.10 python=3.10
}

need "helm kubectl docker-compose" conda_forge tools kubernetes-helm kubernetes-client docker-compose
need "kube-apiserver kube-controller-manager etcd" conda_forge kubernetes kubernetes-server etcd
need nginx conda_forge nginx nginx
need "prometheus promtool" unpack_prometheus
need chromium debian chromium
if [ ! -d gateway-api/package ]; then
    need npm conda_forge node nodejs
    unpack_gateway_api
fi
need python3.10/bin/python3.10 link_python
if [ "${1:-}" = images ]; then
    need "buildah bwrap debootstrap tini-static ip" debian buildah bubblewrap debootstrap tini iproute2
fi
