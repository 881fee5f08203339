// The guest's side of the connection tests, on librdmacm. It prints each event,
// with its status and its private data as text.
//
//   cm listen ADDRESS PORT WORD   accepts or rejects one connection request
//   cm dial ADDRESS PORT WORD     sends one connection request
//
// WORD is sent as private data. "reject" rejects, "disconnect" disconnects once the
// connection is established, and any other word waits for the peer to disconnect.
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

static void create_qp(struct rdma_cm_id *id) {
  struct ibv_qp_init_attr attr = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1}};
  MUST(!rdma_create_qp(id, NULL, &attr));
}

int main(int argc, char **argv) {
  MUST(argc == 5);
  setlinebuf(stdout);
  const char *word = argv[4];
  struct rdma_conn_param param = {
      .private_data = word, .private_data_len = strlen(word),
      .responder_resources = 3, .initiator_depth = 2, .retry_count = 7, .rnr_retry_count = 7};
  struct addrinfo *address;
  MUST(!getaddrinfo(argv[2], argv[3], &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &address));
  struct rdma_event_channel *channel = rdma_create_event_channel();
  struct rdma_cm_id *id;
  MUST(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
  if (!strcmp(argv[1], "listen")) {
    MUST(!rdma_bind_addr(id, address->ai_addr) && !rdma_listen(id, 1));
  } else {
    MUST(!rdma_resolve_addr(id, NULL, address->ai_addr, 60000));
  }

  for (;;) {
    struct rdma_cm_event *e;
    MUST(!rdma_get_cm_event(channel, &e));
    struct rdma_conn_param *peer = &e->param.conn;
    enum rdma_cm_event_type type = e->event;
    id = e->id;
    if (type != RDMA_CM_EVENT_ADDR_RESOLVED && type != RDMA_CM_EVENT_ROUTE_RESOLVED) {
      printf("%s %d \"%.*s\"\n", rdma_event_str(type) + strlen("RDMA_CM_EVENT_"), e->status,
             peer->private_data_len, peer->private_data ? (const char *)peer->private_data : "");
    }
    MUST(!rdma_ack_cm_event(e));
    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      MUST(!rdma_resolve_route(id, 60000));
      break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      create_qp(id);
      MUST(!rdma_connect(id, &param));
      break;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
      if (!strcmp(word, "reject")) {
        MUST(!rdma_reject(id, word, strlen(word)));
        return 0;
      }
      create_qp(id);
      MUST(!rdma_accept(id, &param));
      break;
    case RDMA_CM_EVENT_ESTABLISHED:
      MUST(strcmp(word, "disconnect") || !rdma_disconnect(id));
      break;
    default:
      return 0;
    }
  }
}
