PYTHON ?= python3
# Most tests wait on processes and timers, so more of them than there are CPUs can run at once.
TEST_PROCESSES ?= 4

.PHONY: demo test lint bench clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv-test/ready .venv-test/oldest
	.venv-test/bin/pytest -n $(TEST_PROCESSES) $(ARGS)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

bench: .venv-bench/ready
	.ci/install
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv-* build dist *.egg-info

.venv-test/oldest: tests/oldest.txt | .venv-test/ready
	rm -rf $@ $@.new
	.venv-test/bin/pip install --quiet --disable-pip-version-check --no-deps --target $@.new --requirement $<
	.venv-test/bin/pip install --quiet --disable-pip-version-check --no-deps --target $@.new/too-old joblib==1.2.0
	mv $@.new $@

extras-test = [test]
extras-lint = [lint]
extras-bench = [bench]

.venv-%/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable '.$(extras-$*)'
	touch $@
