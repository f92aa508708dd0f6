# SPDX-License-Identifier: MIT
# The Spin models.

BUILD_TESTS += selftests/model/spin.sh
