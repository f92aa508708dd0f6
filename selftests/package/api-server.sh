#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs a command whose kubectl reaches a Kubernetes API server with no nodes. Run this as the first
# process of new PID and network namespaces, which end the servers. usage: api-server.sh FOLDER COMMAND...
set -eu
folder=$1
token=$(openssl rand -hex 16)
export HOME=$folder KUBECONFIG=$folder/config

ip link set lo up
openssl genrsa -out "$folder/accounts.key" 2048 2>/dev/null
echo "$token,admin,admin,system:masters" >"$folder/tokens"
etcd --data-dir "$folder/etcd" >"$folder/etcd.log" 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 192.0.2.1 \
	--cert-dir "$folder" --token-auth-file "$folder/tokens" --allow-privileged --service-cluster-ip-range 10.0.0.0/24 \
	--service-account-issuer test --service-account-{signing-,}key-file="$folder/accounts.key" >"$folder/server.log" 2>&1 &
{
	kubectl config set-cluster test --server https://127.0.0.1:6443 --insecure-skip-tls-verify
	kubectl config set-credentials test --token "$token"
	kubectl config set-context test --cluster test --user test
	kubectl config use-context test
} >/dev/null
until kubectl get --raw /readyz >/dev/null 2>&1; do
	kill -0 $! || { tail "$folder/server.log" && exit 1; }
	sleep 1
done
"${@:2}"
