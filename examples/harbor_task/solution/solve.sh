#!/bin/bash
sed -i 's|return ordered\[middle\]|return (ordered[middle] + ordered[~middle]) / 2|' /app/stats.py
