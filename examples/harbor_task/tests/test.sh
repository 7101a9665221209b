#!/bin/bash
reward=0
cd /app && python3 -c 'from stats import median; assert (median([3, 1, 2]), median([4, 1, 3, 2])) == (2, 2.5)' && reward=1
echo $reward >/logs/verifier/reward.txt
