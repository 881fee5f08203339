// The guest's side of the MAD test, on libibumad.
//
//   umad GID_INDEX PEER_GID
//
// It sends a vendor-class Get to the peer and prints the response. It then
// responds to one such Get, after printing the bytes of its ib_mad_addr.
//
// Over IPv4 it does not wait for the response. Linux matches a response by the GID in
// the GRH, which holds an IPv4 header in that case, and so drops it.
#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

enum { CLASS = UMAD_CLASS_VENDOR_RANGE2_START, OUI = 0x123456, TIMEOUT_MS = 100000 };

int main(int argc, char **argv) {
  MUST(argc == 3 && !umad_init());
  int port = umad_open_port("rxe0", 1);
  struct umad_reg_attr attr = {.mgmt_class = CLASS, .mgmt_class_version = 1, .oui = OUI, .method_mask = {1 << UMAD_METHOD_GET}};
  uint32_t agent;
  MUST(port >= 0 && !umad_register2(port, &attr, &agent));

  struct umad_vendor_packet *mad;
  int size = sizeof *mad;
  void *umad = umad_alloc(1, umad_size() + size);
  mad = umad_get_mad(umad);
  *mad = (struct umad_vendor_packet){
      .mad_hdr = {.base_version = UMAD_BASE_VERSION, .mgmt_class = CLASS, .class_version = 1, .method = UMAD_METHOD_GET, .tid = htobe64(7)},
      .oui = {OUI >> 16, OUI >> 8 & 0xff, OUI & 0xff},
      .data = "from the kernel"};
  ib_mad_addr_t *address = umad_get_mad_addr(umad);
  *address = (ib_mad_addr_t){.qpn = htobe32(1), .qkey = htobe32(UMAD_QKEY), .grh_present = 1, .gid_index = atoi(argv[1]), .hop_limit = 64};
  MUST(inet_pton(AF_INET6, argv[2], address->gid) == 1);
  int timeout = IN6_IS_ADDR_V4MAPPED(address->gid) ? 0 : TIMEOUT_MS;
  MUST(!umad_send(port, agent, umad, size, timeout, 0));
  if (timeout) {
    MUST(umad_recv(port, umad, &size, timeout) >= 0 && !umad_status(umad));
    printf("%#x %s\n", mad->mad_hdr.method, mad->data);
  }

  MUST(umad_recv(port, umad, &size, TIMEOUT_MS) >= 0);
  for (size_t i = 0; i < sizeof *address; i++) {
    printf("%02x", ((unsigned char *)address)[i]);
  }
  mad->mad_hdr.method = UMAD_METHOD_GET_RESP;
  strcat((char *)mad->data, ", and back");
  address->qkey = htobe32(UMAD_QKEY);
  MUST(!umad_send(port, agent, umad, size, 0, 0));
  return 0;
}
