// peer lets a test drive an RC QP of the first RDMA device over TCP.
//
//	peer PORT GID_INDEX_IPV4 GID_INDEX_IPV6
//
// Each connection gets a process with one QP and one region. It reads commands,
// one per line, and replies to each with a line. Numbers are decimal, and have the
// values of libibverbs. Any failure closes the connection.
//
//	open SIZE ACCESS, then SIZE bytes                    QPN MTU ADDRESS RKEY
//	connect GID QPN RECV_PSN SEND_PSN READS RNR_RETRIES
//	recv OFFSET LENGTH
//	post OPCODE OFFSET LENGTH ADDRESS RKEY IMM COMPARE_ADD SWAP
//	next                                                 STATUS OPCODE LENGTH IMM
//	dump                                                 SIZE bytes

#include <arpa/inet.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(ok) ((ok) ? (void)0 : err(1, "line %d: %s", __LINE__, #ok))

enum {
	PORT = 1,
	DEPTH = 128,
	ACK_TIMEOUT = 17, // 0.5 s
	RNR_TIMER = 18,   // 5 ms
	TIMEOUT_SECONDS = 120, // maximum lifetime of a connection
};

static struct ibv_device *device;
static int gid_index[2]; // IPv4, IPv6
static struct ibv_port_attr port;
static struct ibv_mr *mr;
static struct ibv_qp *qp;

static uint64_t read_number(void)
{
	uint64_t n;
	MUST(scanf("%" SCNu64, &n) == 1);
	return n;
}

static struct ibv_sge read_sge(void)
{
	struct ibv_sge s = {.addr = (uintptr_t)mr->addr + read_number(), .lkey = mr->lkey};
	s.length = read_number();
	return s;
}

static void do_open(void)
{
	size_t size = read_number();
	int access = read_number();
	void *memory = valloc(size);
	MUST(memory && getchar() == '\n' && fread(memory, size, 1, stdin) == 1);

	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap = {DEPTH, DEPTH, 1, 1}};
	MUST(context = ibv_open_device(device));
	MUST(!ibv_query_port(context, PORT, &port));
	MUST(pd = ibv_alloc_pd(context));
	MUST(mr = ibv_reg_mr(pd, memory, size, access));
	MUST(init.send_cq = init.recv_cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0));
	MUST(qp = ibv_create_qp(pd, &init));
	printf("%u %d %" PRIuPTR " %u", qp->qp_num, 128 << port.active_mtu, (uintptr_t)memory, mr->rkey);
}

static void modify_qp(enum ibv_qp_state state, struct ibv_qp_attr *attr, int mask)
{
	attr->qp_state = state;
	MUST(!ibv_modify_qp(qp, attr, IBV_QP_STATE | mask));
}

static void do_connect(void)
{
	char text[INET6_ADDRSTRLEN];
	struct in6_addr gid;
	MUST(scanf("%45s", text) == 1 && inet_pton(AF_INET6, text, &gid) == 1);
	struct ibv_qp_attr a = {
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
		.path_mtu = port.active_mtu,
		.ah_attr = {
			.port_num = PORT,
			.is_global = 1,
			.grh = {.hop_limit = 64, .sgid_index = gid_index[!IN6_IS_ADDR_V4MAPPED(&gid)]},
		},
		.min_rnr_timer = RNR_TIMER,
		.timeout = ACK_TIMEOUT,
		.retry_cnt = 7,
	};
	memcpy(&a.ah_attr.grh.dgid, &gid, sizeof gid);
	a.dest_qp_num = read_number();
	a.rq_psn = read_number();
	a.sq_psn = read_number();
	a.max_rd_atomic = a.max_dest_rd_atomic = read_number();
	a.rnr_retry = read_number();

	modify_qp(IBV_QPS_INIT, &a, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
	modify_qp(IBV_QPS_RTR, &a, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	modify_qp(IBV_QPS_RTS, &a, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
			           IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
}

static void do_recv(void)
{
	struct ibv_sge s = read_sge();
	struct ibv_recv_wr wr = {.sg_list = &s, .num_sge = 1}, *bad_wr;
	MUST(!ibv_post_recv(qp, &wr, &bad_wr));
}

static void do_post(void)
{
	struct ibv_send_wr wr = {.opcode = read_number(), .num_sge = 1}, *bad_wr;
	struct ibv_sge s = read_sge();
	uint64_t address = read_number(), rkey = read_number(), imm = read_number(), compare_add = read_number(), swap = read_number();
	wr.sg_list = &s;
	wr.imm_data = htonl(imm);
	if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (typeof(wr.wr.atomic)){address, compare_add, swap, rkey};
	else
		wr.wr.rdma = (typeof(wr.wr.rdma)){address, rkey};
	MUST(!ibv_post_send(qp, &wr, &bad_wr));
}

static void do_next(void)
{
	struct ibv_wc wc;
	int n;
	while (!(n = ibv_poll_cq(qp->send_cq, 1, &wc)))
		usleep(1000);
	MUST(n == 1);
	printf("%d %d %u %u", wc.status, wc.opcode, wc.byte_len, wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : 0);
}

static void do_dump(void)
{
	MUST(fwrite(mr->addr, mr->length, 1, stdout) == 1);
}

static const struct {
	const char *name;
	void (*run)(void);
} commands[] = {
	{"open", do_open}, {"connect", do_connect}, {"recv", do_recv},
	{"post", do_post}, {"next", do_next},       {"dump", do_dump}, {},
};

static void serve(int conn)
{
	alarm(TIMEOUT_SECONDS);
	MUST(dup2(conn, STDIN_FILENO) >= 0 && dup2(conn, STDOUT_FILENO) >= 0);
	for (char name[16]; scanf("%15s", name) == 1;) {
		int i = 0;
		while (commands[i].name && strcmp(commands[i].name, name))
			i++;
		MUST(commands[i].run);
		commands[i].run();
		MUST(putchar('\n') != EOF && !fflush(stdout));
	}
	exit(0);
}

int main(int argc, char **argv)
{
	MUST(argc == 4);
	gid_index[0] = atoi(argv[2]);
	gid_index[1] = atoi(argv[3]);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	MUST(devices && (device = devices[0]));

	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	MUST(!setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
	MUST(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 4));
	signal(SIGCHLD, SIG_IGN);
	for (;;) {
		int conn = accept(listener, NULL, NULL), child;
		MUST(conn >= 0 && (child = fork()) >= 0);
		if (!child)
			serve(conn);
		close(conn);
	}
}
