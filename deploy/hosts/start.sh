#!/bin/sh
# Usage: start.sh CERTIFICATES scheduler [FLAG...]
#        start.sh CERTIFICATES worker tls://HOST:8786 [FLAG...]
# The dashboard is not encrypted, so it stays on loopback.
set -eu
certificates=$1 role=$2
shift 2
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=true
exec dask "$role" --protocol tls --dashboard-address 127.0.0.1:0 --tls-ca-file "$certificates/ca.pem" \
  --tls-cert "$certificates/member.pem" --tls-key "$certificates/member.key" "$@"
