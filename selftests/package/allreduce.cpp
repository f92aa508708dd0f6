// SPDX-License-Identifier: MIT
// examples/allreduce.c, as a C++ program would have it.
#include <iostream>
#include <memory>
#include <vector>

#include <berth.h>

int main()
{
	std::vector<float> tensor{ 1, 2, 3, 4 };
	berth_comm *joined = nullptr;
	int ret = berth_comm_join(nullptr, 30 * BERTH_SEC, &joined);
	std::unique_ptr<berth_comm, decltype(&berth_comm_close)> comm(joined, berth_comm_close);

	if (ret || berth_allreduce(comm.get(), tensor.data(), tensor.data(), tensor.size(),
				   BERTH_F32, BERTH_SUM, nullptr, BERTH_FOREVER)) {
		std::cerr << berth_last_error() << '\n';
		return 1;
	}
	std::cout << "rank " << berth_comm_rank(comm.get()) << ':';
	for (float value : tensor)
		std::cout << ' ' << value;
	std::cout << '\n';
}
