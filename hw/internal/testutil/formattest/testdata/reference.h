// Code shared by the mlx4 and mlx5 reference programs. Each prints ring entries as "name
// hex" lines, built only from rdma-core's structs, constants and inline functions. Package
// formattest uses the same field values.
//
// Usage: reference ADDRESS COUNTER
//
// ADDRESS is the address of the data buffer, and COUNTER is the counter of each send WQE.
//
// Before including this file, define SIGNALED and SOLICITED, and the macros DV(name) and
// K(name), which add the format's lower-case and upper-case prefix to name.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { QPN = 0xabcdef, PEER_QPN = 0x123456, CQN = 0x654321, LKEY = 0x11223344, RKEY = 0x55667788 };
enum { IMM = 0x0a0b0c0d, QKEY = 0x01020304, LID = 0xbeef, SL = 5, TAG = 0x1240, LENGTH = 0x010203 };
enum { PORT = 2, PD = 0x778899, GID_INDEX = 3, HOP_LIMIT = 64, CLASS = 0x28, FLOW = 0xfedcb, PKEY_INDEX = 0x45 };
enum { UNIT = sizeof(struct DV(_wqe_data_seg)) };

static uint8_t zeros[16], dgid[16] = {0xfe, [15] = 9};
static uintptr_t address;
static uint16_t counter;

// The entry being built.
static _Alignas(64) uint8_t entry[512];
static size_t used;

// Defined by each format's program.
static void add_inline_data(uint32_t length);
static void add_empty_sge(size_t offset);
static void add_datagram(int global);
static void finish_wqe(const char *name, uint8_t opcode, uint8_t flags, uint32_t imm);
static void emit_error_cqe(const char *name, int send, uint8_t syndrome);
static void emit_format_entries(void);

static void *add(size_t size) {
	used += size;
	return entry + used - size;
}

static void add32(uint32_t value) { *(__be32 *)add(4) = htobe32(value); }

static void emit_as(const char *prefix, const char *name) {
	printf("%s%s ", prefix, name);
	for (size_t i = 0; i < used; i++)
		printf("%02x", entry[i]);
	putchar('\n');
	memset(entry, 0, sizeof entry);
	used = 0;
}

static void emit(const char *name) { emit_as("", name); }

static void add_data(size_t offset, uint32_t length) { DV(dv_set_data_seg)(add(UNIT), length, LKEY, address + offset); }

static void add_terminator(void) { DV(dv_set_data_seg)(add(UNIT), 0, K(INVALID_LKEY), 0); }

// add_inline_segment adds an inline segment with length bytes, starting at byte first of
// the data. Byte i of the data is i.
static void add_inline_segment(uint32_t first, uint32_t length) {
	add32(K(INLINE_SEG) | length);
	for (uint32_t i = 0; i < length; i++)
		*(uint8_t *)add(1) = first + i;
	add(-used % UNIT);
}

static void add_remote(void) {
	struct DV(_wqe_raddr_seg) *seg = add(sizeof *seg);
	seg->raddr = htobe64(0x0102030405060708), seg->rkey = htobe32(RKEY);
}

static void add_atomic(uint64_t compare) {
	struct DV(_wqe_atomic_seg) *seg = add(sizeof *seg);
	seg->swap_add = htobe64(0x1112131415161718), seg->compare = htobe64(compare);
}

#define WQE(name, opcode, flags, imm, ...) \
	(add(sizeof(struct DV(_wqe_ctrl_seg))), __VA_ARGS__, finish_wqe(name, K(OPCODE_##opcode), flags, imm))

static void emit_sends(void) {
	WQE("send", SEND, SIGNALED, 0, add_data(0, 8));
	WQE("send-imm", SEND_IMM, SIGNALED, IMM, add_data(0, 8));
	WQE("send-invalidate", SEND_INVAL, SIGNALED, RKEY, add_data(0, 8));
	WQE("write", RDMA_WRITE, SIGNALED, 0, add_remote(), add_data(0, 8));
	WQE("write-imm", RDMA_WRITE_IMM, SIGNALED, IMM, add_remote(), add_data(0, 8));
	WQE("read", RDMA_READ, SIGNALED, 0, add_remote(), add_data(0, 8));
	WQE("compare-swap", ATOMIC_CS, SIGNALED, 0, add_remote(), add_atomic(0x2122232425262728), add_data(0, 8));
	WQE("fetch-add", ATOMIC_FA, SIGNALED, 0, add_remote(), add_atomic(0), add_data(0, 8));
	WQE("unsignaled", SEND, 0, 0, add_data(0, 8));
	WQE("solicited", SEND, SIGNALED | SOLICITED, 0, add_data(0, 8));
	WQE("fenced", SEND, SIGNALED | K(WQE_CTRL_FENCE), 0, add_data(0, 8));
	WQE("empty", SEND, SIGNALED, 0, add_empty_sge(0));
	WQE("list", RDMA_WRITE, SIGNALED, 0, add_remote(), add_data(0, 1), add_data(10, 2), add_empty_sge(15), add_data(20, 3), add_data(30, 4));
	WQE("inline-12", SEND, SIGNALED, 0, add_inline_data(12));
	WQE("inline-13", SEND, SIGNALED, 0, add_inline_data(13));
	WQE("inline-200", RDMA_WRITE, SIGNALED, 0, add_remote(), add_inline_data(200));
	WQE("datagram", SEND, SIGNALED, 0, add_datagram(0), add_data(0, 8));
	WQE("datagram-global", SEND_IMM, SIGNALED, IMM, add_datagram(1), add_inline_data(12));
}

static void add_srq_link(uint16_t next) {
	struct DV(_wqe_srq_next_seg) *seg = add(sizeof *seg);
	seg->next_wqe_index = htobe16(next);
}

static void emit_receives(void) {
	add_data(0, 8), add_data(10, 2), emit("recv-full");
	add_data(0, 8), add_terminator(), emit("recv-short");
	add_terminator(), emit("recv-empty");
	add_srq_link(1), add_data(0, 8), add_terminator(), emit("srq-first");
	add_srq_link(2), add_data(0, 8), add_data(10, 2), add_terminator(), emit("srq-second");
	add32(3), emit("record/recv");
	add32(3), emit("record/srq");
	add32(3), emit("record/cq");
}

#define SEND_ERROR(syndrome) emit_error_cqe(#syndrome, 1, K(CQE_SYNDROME_##syndrome##_ERR))

static void emit_errors(void) {
	SEND_ERROR(LOCAL_LENGTH), SEND_ERROR(LOCAL_QP_OP), SEND_ERROR(LOCAL_PROT), SEND_ERROR(WR_FLUSH);
	SEND_ERROR(MW_BIND), SEND_ERROR(BAD_RESP), SEND_ERROR(LOCAL_ACCESS), SEND_ERROR(REMOTE_INVAL_REQ);
	SEND_ERROR(REMOTE_ACCESS), SEND_ERROR(REMOTE_OP), SEND_ERROR(TRANSPORT_RETRY_EXC);
	SEND_ERROR(RNR_RETRY_EXC), SEND_ERROR(REMOTE_ABORTED);
	emit_error_cqe("recv-error", 0, K(CQE_SYNDROME_WR_FLUSH_ERR));
}

int main(int argc, char **argv) {
	if (argc != 3)
		return 2;
	address = strtoull(argv[1], NULL, 10);
	counter = atoi(argv[2]);
	emit_sends();
	emit_receives();
	emit_errors();
	emit_format_entries();
	return 0;
}
