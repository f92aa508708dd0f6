# SPDX-License-Identifier: MIT
# The network's benchmarks, and the communicator's tests over each of its transports.

$(O)/bench/net-ucx: $(O)/obj/selftests/bench/ranks.o selftests/bench/peer_mpi.c selftests/bench/peer_ucx.c
	$(call say,MPICC) mpicc.openmpi $(CFLAGS) $^ -lucp -lucs -o $@

benches: $(if $(filter openmpi,$(MPIS)),$(O)/bench/net-ucx)
