// Prints mlx4 ring entries as rdma-core lays them out. See reference.h.

#include <infiniband/mlx4dv.h>

#define DV(name) mlx4##name
#define K(name) MLX4_##name
enum { SIGNALED = MLX4_WQE_CTRL_CQ_UPDATE, SOLICITED = MLX4_WQE_CTRL_SOLICIT };

#include "reference.h"

enum { WQE_CNT = 32, VLAN = 0x123 };

static void add_inline_data(uint32_t length) {
	for (uint32_t done = 0, n; done < length; done += n) {
		uint32_t capacity = MLX4_INLINE_ALIGN - used % MLX4_INLINE_ALIGN - sizeof(struct mlx4_wqe_inline_seg);
		add_inline_segment(done, n = length - done < capacity ? length - done : capacity);
	}
}

// An empty SGE is encoded as an empty inline segment.
static void add_empty_sge(size_t offset) { add_data(offset, MLX4_INLINE_SEG); }

static void add_datagram(int global) {
	struct mlx4_wqe_datagram_seg *seg = add(sizeof *seg);
	uint32_t port_pd = PORT << 24 | PD;
	if (global)
		mlx4dv_set_dgram_seg(seg, port_pd, 0x80, LID, GID_INDEX, 0, HOP_LIMIT, SL << 28 | CLASS << 20 | FLOW, dgid, PEER_QPN, QKEY, 0, zeros);
	else
		mlx4dv_set_dgram_seg(seg, port_pd, 0, LID, 0, 0, 0, SL << 28, zeros, PEER_QPN, QKEY, 0, zeros);
}

static void add_ethernet(uint32_t tagged, uint16_t vlan) {
	uint8_t mac[] = {2, 0xb1, 0xb2, 0xb3, 0xb4, 0xb5};
	struct mlx4_wqe_datagram_seg *seg = add(sizeof *seg);
	mlx4dv_set_dgram_seg(seg, tagged << 29 | PORT << 24 | PD, 0x80, 0, GID_INDEX, 0, HOP_LIMIT,
			     (uint32_t)SL << 29 | CLASS << 20 | FLOW, dgid, PEER_QPN, QKEY, vlan, mac);
}

static void finish_wqe(const char *name, uint8_t opcode, uint8_t flags, uint32_t imm) {
	uint32_t owner = counter & WQE_CNT ? 1u << 31 : 0;
	uint8_t fence = flags & MLX4_WQE_CTRL_FENCE;
	mlx4dv_set_ctrl_seg((void *)entry, owner | opcode, fence | used / UNIT, flags & ~fence, htobe32(imm));
	emit(name);
	add32(QPN << 8), add32(0), emit_as("doorbell/", name); // The register has 32 bits.
}

static struct mlx4_cqe *add_cqe(uint8_t opcode) {
	struct mlx4_cqe *e = add(sizeof *e);
	*e = (struct mlx4_cqe){.vlan_my_qpn = htobe32(QPN), .byte_cnt = htobe32(LENGTH), .wqe_index = htobe16(TAG), .owner_sr_opcode = opcode};
	return e;
}

static struct mlx4_cqe *add_datagram_cqe(uint32_t status, uint16_t checksum) {
	struct mlx4_cqe *e = add_cqe(MLX4_RECV_OPCODE_SEND);
	e->g_mlpath_rqpn = htobe32(PEER_QPN), e->sl_vid = htobe16(SL << 12), e->rlid = htobe16(LID);
	e->status = htobe32(status), e->checksum = htobe16(checksum);
	return e;
}

static void emit_error_cqe(const char *name, int send, uint8_t syndrome) {
	struct mlx4_err_cqe *e = add(sizeof *e);
	*e = (struct mlx4_err_cqe){.vlan_my_qpn = htobe32(QPN), .wqe_index = htobe16(TAG), .syndrome = syndrome};
	e->owner_sr_opcode = (send ? MLX4_CQE_IS_SEND_MASK : 0) | MLX4_CQE_OPCODE_ERROR;
	emit(name);
}

static void emit_arm(const char *name, uint32_t sequence, uint32_t command) {
	add32(sequence << 28 | command | CQN), add32(3), emit_as("doorbell/", name);
	add32(3), add32(sequence << 28 | command | 3), emit_as("record/", name);
}

static void emit_checksum_cqes(void) {
	enum { IPV4 = MLX4_CQE_STATUS_IPV4_PKT, IP_OK = MLX4_CQE_STATUS_IP_HDR_CSUM_OK, L4_OK = MLX4_CQE_STATUS_TCP_UDP_CSUM_OK };
	// Only Linux's <linux/mlx4/cq.h> has these.
	enum { FRAGMENT = 1 << 23, IPV6 = 1 << 24, OPTIONS = 1 << 25, TCP = 1 << 26, UDP = 1 << 27 };
	add_datagram_cqe(IPV4 | TCP, 0xffff), emit("csum-none");
	add_datagram_cqe(IPV4 | IP_OK | TCP, 0xff34), emit("csum-ip");
	add_datagram_cqe(MLX4_CQE_STATUS_IPV4_CSUM_OK | TCP, 0xffff), emit("csum-both");
	add_datagram_cqe(MLX4_CQE_STATUS_IPV4_CSUM_OK | OPTIONS | UDP, 0xffff), emit("csum-options");
	add_datagram_cqe(IPV4 | IP_OK | FRAGMENT, 0), emit("csum-fragment");
	add_datagram_cqe(IPV6 | UDP | L4_OK, 0xffff), emit("csum-ipv6");
	add_datagram_cqe(MLX4_CQE_STATUS_IPV4_CSUM_OK, 0), emit("csum-by-bit");
	add_datagram_cqe(IPV4 | IP_OK | UDP, 0xffff), emit("csum-by-sum");
	add_datagram_cqe(IPV4 | IP_OK, 0xffff), emit("csum-other-protocol");
	add_datagram_cqe(IPV4 | L4_OK | TCP, 0xffff), emit("csum-l4-only");
}

static void emit_format_entries(void) {
	WQE("inline-44", SEND, SIGNALED, 0, add_inline_data(44));
	WQE("inline-45", SEND, SIGNALED, 0, add_inline_data(45));
	WQE("inline-104", SEND, SIGNALED, 0, add_inline_data(104));
	WQE("datagram-inline-61", SEND, SIGNALED, 0, add_datagram(0), add_inline_data(61));
	WQE("untagged", SEND, SIGNALED, 0, add_ethernet(0, 0xffff), add_data(0, 8));
	WQE("tagged", SEND, SIGNALED, 0, add_ethernet(1, SL << 13 | VLAN), add_data(0, 8));
	WQE("fill-ip", SEND, SIGNALED | MLX4_WQE_CTRL_IP_HDR_CSUM, 0, add_datagram(0), add_data(0, 8));
	WQE("fill-l4", SEND, SIGNALED | MLX4_WQE_CTRL_TCP_UDP_CSUM, 0, add_datagram(0), add_data(0, 8));

	add_cqe(MLX4_CQE_IS_SEND_MASK | MLX4_OPCODE_SEND), emit("sent");
	add_cqe(MLX4_CQE_IS_SEND_MASK | MLX4_OPCODE_RDMA_READ), emit("read-completed");
	add_cqe(MLX4_RECV_OPCODE_SEND), emit("received");
	add_cqe(MLX4_RECV_OPCODE_SEND_IMM)->immed_rss_invalid = htobe32(IMM), emit("received-imm");
	add_cqe(MLX4_RECV_OPCODE_RDMA_WRITE_IMM)->immed_rss_invalid = htobe32(IMM), emit("written-imm");
	add_cqe(MLX4_RECV_OPCODE_SEND_INVAL)->immed_rss_invalid = htobe32(RKEY), emit("invalidated");
	add_cqe(MLX4_CQE_OPCODE_RESIZE), emit("resized");
	add_datagram_cqe(0, 0), emit("datagram-received");
	add_datagram_cqe(0, 0)->g_mlpath_rqpn |= htobe32(1u << 31), emit("grh");
	add_datagram_cqe(0, 0)->g_mlpath_rqpn |= htobe32(0x7f << 24), emit("path-bits");
	add_datagram_cqe(0, 0)->immed_rss_invalid = htobe32(PKEY_INDEX), emit("partition");
	struct mlx4_cqe *e = add_datagram_cqe(0, 0);
	e->vlan_my_qpn |= htobe32(MLX4_CQE_VLAN_PRESENT_MASK), e->sl_vid = htobe16(SL << 13 | VLAN), emit("datagram-vlan");
	emit_checksum_cqes();

	mlx4dv_set_cqe_owner(add(sizeof *e), MLX4_CQE_OWNER_MASK), emit("unused");
	mlx4dv_set_cqe_owner(add_cqe(MLX4_RECV_OPCODE_SEND), MLX4_CQE_OWNER_MASK), emit("received-odd-pass");
	emit_arm("arm", 1, MLX4_CQ_DB_REQ_NOT);
	emit_arm("arm-solicited", 2, MLX4_CQ_DB_REQ_NOT_SOL);
}
