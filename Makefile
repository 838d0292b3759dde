.PHONY: demo test types models

# Seconds. Allows for a slow hub mirror; an inherited value above 24 days overflows in epoll.
export HF_HUB_ETAG_TIMEOUT := 600

demo:
	@scripts/env python -m la3d_ros.examples.demo

test:
	scripts/env ruff check
	scripts/env ruff format --check
	$(MAKE) --jobs 2 types models
	OMP_NUM_THREADS=1 scripts/env pytest --numprocesses 2 --dist loadfile

types:
	scripts/env mypy

models:
	scripts/env la3d fetch
	scripts/env python test/fetch_models.py
