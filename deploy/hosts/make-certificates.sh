#!/bin/sh
# Usage: make-certificates.sh FOLDER
# Makes an authority, and one certificate for every member of the cluster. Whoever has member.key can run code on it.
set -eu
umask 077
mkdir "$1" && cd "$1"
key="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
openssl req -x509 $key -days 365 -subj /CN=kmedist-authority -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
openssl req -x509 $key -days 365 -subj /CN=kmedist-member -addext basicConstraints=CA:FALSE \
  -CA ca.pem -CAkey ca.key -keyout member.key -out member.pem
rm ca.key
