package eth

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/wire"
)

var native = binary.NativeEndian

// bpfPacketType is SKF_AD_OFF + SKF_AD_PKTTYPE.
const bpfPacketType = 1<<32 - 0x1000 + 4

// filter accepts incoming RoCEv1 frames. It runs after the kernel has stripped a VLAN tag.
var filter = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: wire.EthernetSize - 2},
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(wire.EtherTypeRoCEv1), Jf: 3},
	{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: bpfPacketType},
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.PACKET_OUTGOING, Jt: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: wire.MaxFrameSize},
	{Code: unix.BPF_RET | unix.BPF_K, K: 0},
}

// openSocket returns a socket for the RoCEv1 frames of an interface. It is bound to
// ETH_P_ALL, because the kernel discards a frame's VLAN tag before it delivers the frame
// to sockets that are bound to one protocol.
func openSocket(ifindex int) (sock.FD, error) {
	fd, err := sock.Open(unix.AF_PACKET, unix.SOCK_RAW, sock.Option{Level: unix.SOL_PACKET, Name: unix.PACKET_AUXDATA, Value: 1})
	if errors.Is(err, unix.EPERM) {
		return fd, fmt.Errorf("%w: eth needs CAP_NET_RAW: run as root, give the program `setcap cap_net_raw+ep`, or use udp", err)
	} else if err != nil {
		return fd, err
	}
	// This avoids a copy of each sent frame. Before Linux 4.20, the filter drops that copy.
	_ = fd.SetOption(sock.Option{Level: unix.SOL_PACKET, Name: unix.PACKET_IGNORE_OUTGOING, Value: 1})

	err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
	if err == nil {
		all := native.Uint16([]byte{0, unix.ETH_P_ALL})
		err = unix.Bind(int(fd), &unix.SockaddrLinklayer{Protocol: all, Ifindex: ifindex})
	}
	if err != nil {
		fd.Close()
		return -1, fmt.Errorf("packet socket: %w", err)
	}
	return fd, nil
}

// changeMembership adds mac to the adapter's receive filter, or removes it.
func (m *Medium) changeMembership(op int, mac hw.MAC) error {
	request := unix.PacketMreq{Ifindex: int32(m.Interface.Index), Type: unix.PACKET_MR_UNICAST, Alen: uint16(len(mac))}
	if isMulticastMAC(mac) {
		request.Type = unix.PACKET_MR_MULTICAST
	}
	copy(request.Address[:], mac[:])
	if err := unix.SetsockoptPacketMreq(int(m.fd), unix.SOL_PACKET, op, &request); err != nil {
		return fmt.Errorf("receive on %v at %s: %w", mac, m.Interface.Name, err)
	}
	return nil
}

// changePromiscuity acquires or releases a reference to the adapter's promiscuous mode.
func (m *Medium) changePromiscuity(op int) error {
	request := unix.PacketMreq{Ifindex: int32(m.Interface.Index), Type: unix.PACKET_MR_PROMISC}
	if err := unix.SetsockoptPacketMreq(int(m.fd), unix.SOL_PACKET, op, &request); err != nil {
		return fmt.Errorf("receive tagged frames at %s: %w", m.Interface.Name, err)
	}
	return nil
}

func isMulticastMAC(mac hw.MAC) bool { return mac[0]&1 != 0 }

// strippedTag returns the VLAN tag that the kernel stripped from a frame. It returns false
// if the tag was not 802.1Q.
func strippedTag(control sock.Control) (wire.VLAN, bool) {
	const status, tci, tpid, size = 0, 16, 18, 20 // in struct tpacket_auxdata
	_, aux, _ := control.Next()
	if len(aux) < size || native.Uint32(aux[status:])&unix.TP_STATUS_VLAN_VALID == 0 {
		return wire.VLAN{}, true
	}
	return wire.VLANOf(native.Uint16(aux[tci:])), wire.EtherType(native.Uint16(aux[tpid:])) == wire.EtherTypeVLAN
}
