#!/bin/bash
# SPDX-License-Identifier: MIT
# The commands of docs/guides/tensor-parallelism.md give the results that it shows.
# shellcheck source=selftests/guides/common.sh
source "$(dirname "$0")/common.sh"

VENV=$(realpath -ms "${VENV:-build/venv}")
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface} HF_HUB_DISABLE_PROGRESS_BARS=1

# Stands in for pip, which would download torch again. It gives the new environment the packages
# that the tests have. selftests/package/wheel.sh runs a real "pip install" of the source.
pip() {
	same "install .[torch] transformers" "$*"
	same "$HOME/berth-env" "$VIRTUAL_ENV"
	grep -q '^torch = \["torch' "$top/pyproject.toml"
	printf '%s\n' "$BUILD/python" "$VENV"/lib/*/site-packages >"$(echo "$VIRTUAL_ENV"/lib/*/site-packages)/tests.pth"
	printf '#!/bin/sh\nexec python -m torch.distributed.run "$@"\n' >"$VIRTUAL_ENV/bin/torchrun"
	chmod +x "$VIRTUAL_ENV/bin/torchrun"
}

python3() { "$VENV/bin/python" "$@" --without-pip; }

need_the_model() {
	python - <<-'END' || skip "it cannot download GPT-2, so the last step was not run"
		from huggingface_hub import hf_hub_download
		for file in "config.json", "tokenizer.json", "model.safetensors":
		    hf_hub_download("openai-community/gpt2", file)
	END
}

# shellcheck disable=SC2119
test_the_guide() {
	[[ -x $VENV/bin/python ]] || skip "there is no virtual environment at $VENV; run make deps-test"
	start_guide tensor-parallelism
	ln -s "$top/selftests" .
	HOME=$PWD
	unset PYTHONPATH
	skip_step "make deps"
	step

	step
	shows

	need_the_model
	step
	shows 's/^[0-9.]+ tokens a second/N tokens a second/'
	end_guide
}

run_tests
