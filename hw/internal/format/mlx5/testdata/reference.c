// Prints mlx5 ring entries as rdma-core lays them out. See reference.h.

#include <infiniband/mlx5dv.h>
#include <stddef.h>

#define DV(name) mlx5##name
#define K(name) MLX5_##name
enum { SIGNALED = MLX5_WQE_CTRL_CQ_UPDATE, SOLICITED = MLX5_WQE_CTRL_SOLICITED };

#include "reference.h"

static void add_inline_data(uint32_t length) { add_inline_segment(0, length); }

// An empty SGE is omitted.
static void add_empty_sge(size_t offset) {}

static void add_datagram(int global) {
	struct mlx5_wqe_datagram_seg *seg = add(sizeof *seg);
	if (global)
		mlx5dv_set_dgram_seg(seg, 0, PEER_QPN, 1, SL, 0, LID, zeros, CLASS, HOP_LIMIT, 1 << 30 | GID_INDEX << 20 | FLOW, dgid);
	else
		mlx5dv_set_dgram_seg(seg, 0, PEER_QPN, 1, SL, 0, LID, zeros, 0, 0, 0, zeros);
	seg->av.key.qkey.qkey = htobe32(QKEY);
}

// One unit of padding comes first. Without inline headers, the segment ends before inline_hdr.
static void add_ethernet(uint8_t checksums) {
	add(UNIT);
	mlx5dv_set_eth_seg(add(offsetof(struct mlx5_wqe_eth_seg, inline_hdr)), checksums, 0, 0, zeros);
}

static void finish_wqe(const char *name, uint8_t opcode, uint8_t flags, uint32_t imm) {
	uint16_t next = counter + (used + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;
	mlx5dv_set_ctrl_seg((void *)entry, counter, opcode, 0, QPN, flags, used / UNIT, 0, htobe32(imm));
	uint64_t start = *(uint64_t *)entry;
	emit(name);
	*(uint64_t *)add(8) = start, emit_as("doorbell/", name);
	add32(next), emit_as("record/", name);
}

static struct mlx5_cqe64 *add_cqe(uint8_t opcode) {
	struct mlx5_cqe64 *e = add(sizeof *e);
	*e = (struct mlx5_cqe64){.byte_cnt = htobe32(LENGTH), .sop_drop_qpn = htobe32(QPN), .wqe_counter = htobe16(TAG)};
	e->op_own = opcode << 4;
	return e;
}

static struct mlx5_cqe64 *add_datagram_cqe(uint32_t grh, uint8_t checks, uint8_t l3_type) {
	struct mlx5_cqe64 *e = add_cqe(MLX5_CQE_RESP_SEND);
	e->slid = htobe16(LID);
	e->flags_rqpn = htobe32(grh << 28 | SL << 24 | PEER_QPN);
	e->hds_ip_ext = checks;
	e->l4_hdr_type_etc = l3_type << 2;
	return e;
}

static void emit_error_cqe(const char *name, int send, uint8_t syndrome) {
	struct mlx5_err_cqe *e = add(sizeof *e);
	*e = (struct mlx5_err_cqe){.syndrome = syndrome, .s_wqe_opcode_qpn = htobe32(QPN), .wqe_counter = htobe16(TAG)};
	e->op_own = (send ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR) << 4;
	emit(name);
}

static void emit_arm(const char *name, uint32_t sequence, uint32_t command) {
	add32(sequence << 28 | command | 3), add32(CQN), emit_as("doorbell/", name);
	add32(3), add32(sequence << 28 | command | 3), emit_as("record/", name);
}

static void emit_format_entries(void) {
	WQE("fill-ip", SEND, SIGNALED, 0, add_datagram(0), add_ethernet(MLX5_ETH_WQE_L3_CSUM), add_data(0, 8));
	WQE("fill-l4", SEND, SIGNALED, 0, add_datagram(0), add_ethernet(MLX5_ETH_WQE_L4_CSUM), add_data(0, 8));

	enum { BOTH_OK = MLX5_CQE_L3_OK | MLX5_CQE_L4_OK, IPV4 = MLX5_CQE_L3_HDR_TYPE_IPV4 };
	add_cqe(MLX5_CQE_REQ)->sop_drop_qpn = htobe32(MLX5_OPCODE_SEND << 24 | QPN), emit("sent");
	add_cqe(MLX5_CQE_REQ)->sop_drop_qpn = htobe32(MLX5_OPCODE_RDMA_READ << 24 | QPN), emit("read-completed");
	add_cqe(MLX5_CQE_RESP_SEND), emit("received");
	add_cqe(MLX5_CQE_RESP_SEND_IMM)->imm_inval_pkey = htobe32(IMM), emit("received-imm");
	add_cqe(MLX5_CQE_RESP_WR_IMM)->imm_inval_pkey = htobe32(IMM), emit("written-imm");
	add_cqe(MLX5_CQE_RESP_SEND_INV)->imm_inval_pkey = htobe32(RKEY), emit("invalidated");
	add_cqe(MLX5_CQE_RESP_SEND)->op_own |= MLX5_INLINE_SCATTER_32, emit("scattered");
	add_datagram_cqe(0, 0, 0), emit("datagram-received");
	add_datagram_cqe(1, 0, 0), emit("grh");
	add_datagram_cqe(2, 0, 0), emit("grh-high-bit");
	add_datagram_cqe(0, 0, 0)->imm_inval_pkey = htobe32(PKEY_INDEX), emit("partition");
	add_datagram_cqe(0, 0, IPV4), emit("csum-none");
	add_datagram_cqe(0, MLX5_CQE_L3_OK, IPV4), emit("csum-ip");
	add_datagram_cqe(0, BOTH_OK, IPV4), emit("csum-both");
	add_datagram_cqe(0, MLX5_CQE_L2_OK | MLX5_CQE_L4_OK, IPV4), emit("csum-l4-only");
	add_datagram_cqe(0, BOTH_OK, MLX5_CQE_L3_HDR_TYPE_IPV6), emit("csum-ipv6");

	((struct mlx5_cqe64 *)add(sizeof(struct mlx5_cqe64)))->op_own = MLX5_CQE_INVALID << 4, emit("unused");
	mlx5dv_set_cqe_owner(add_cqe(MLX5_CQE_RESP_SEND), 1), emit("received-odd-pass");
	emit_arm("arm", 0, MLX5_CQ_DB_REQ_NOT);
	emit_arm("arm-solicited", 1, MLX5_CQ_DB_REQ_NOT_SOL);
}
