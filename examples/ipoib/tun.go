package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// openTUN creates an interface that exists until the returned file is closed. Packets read
// from the file have a virtio_net_hdr, and incomplete TCP and UDP checksums.
func openTUN(name, address string, mtu int) (*os.File, error) {
	addr, err := netlink.ParseAddr(address)
	if err != nil {
		return nil, err
	}
	addr.Flags = unix.IFA_F_NODAD
	link := &netlink.Tuntap{
		Name: name, Mode: netlink.TUNTAP_MODE_TUN, Queues: 1, NonPersist: true,
		Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR | netlink.TUNTAP_TUN_EXCL,
	}
	if err := netlink.LinkAdd(link); err != nil {
		return nil, fmt.Errorf("create interface %s, which requires CAP_NET_ADMIN: %w", name, err)
	}
	tun := link.Fds[0]
	if err := cmp.Or(offloadChecksums(tun), netlink.LinkSetMTU(link, mtu), netlink.AddrAdd(link, addr), netlink.LinkSetUp(link)); err != nil {
		return nil, errors.Join(fmt.Errorf("set up %s with an MTU of %d: %w", name, mtu, err), tun.Close())
	}
	return tun, nil
}

func offloadChecksums(tun *os.File) (err error) {
	raw, err := tun.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.IoctlSetInt(int(fd), unix.TUNSETOFFLOAD, unix.TUN_F_CSUM) })
	return cmp.Or(controlErr, err)
}
