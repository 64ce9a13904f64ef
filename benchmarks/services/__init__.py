"""Generated services on a busy device, each run on CuPy's pool and on ours."""
