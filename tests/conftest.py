import os

# Tests run side by side, and OpenMP threads that outnumber the cores spin for seconds.
os.environ.setdefault("OMP_NUM_THREADS", "1")
