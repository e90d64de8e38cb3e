#!/usr/bin/env bash
# Trains on two ranks, and resumes on three. It needs the service of the quick start, and FOREBAY_CONTROL.
set -euo pipefail
cd "$(dirname "$0")/../../.."

export FOREBAY_TENANT=train
python gpu-client/python/examples/train.py corpus --ranks 2    # stores samples, trains on them, and saves
python gpu-client/python/examples/train.py corpus --ranks 3    # loads that checkpoint, and goes on
forebay files ls corpus | grep checkpoint/
