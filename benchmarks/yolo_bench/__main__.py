"""`python -m yolo_bench`, for a checkout that is not installed."""

from yolo_bench.cli import main

main()
