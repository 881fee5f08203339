// Package capture reads and writes packet captures of RDMA traffic.
//
// A [Writer] stores InfiniBand and Ethernet frames in a pcapng file that Wireshark reads.
// A [Reader] reads a pcap or pcapng file one record at a time: it strips the link header,
// parses the envelope, splits a GSO or GRO datagram into packets, verifies their CRCs and
// returns each as a [Packet].
package capture

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/dpeng/dpeng/hw"
)

// A Writer writes a pcapng file. It is safe for concurrent use: mu guards every other
// field. After the first error every call returns that error, so a data path may ignore
// the errors of Write and check only Close.
//
// An interface block is added for a link layer only when its first frame is written,
// because tcpdump rejects a file that declares both link layers.
type Writer struct {
	mu         sync.Mutex
	out        io.Writer
	file       *pcapgo.NgWriter
	interfaces map[hw.LinkLayer]int
	erf        []byte
	err        error
}

var linkTypes = map[hw.LinkLayer]layers.LinkType{hw.Ethernet: layers.LinkTypeEthernet, hw.InfiniBand: linkTypeERF}

// NewWriter returns a Writer with buffered output to out.
func NewWriter(out io.Writer) *Writer {
	return &Writer{out: out, interfaces: make(map[hw.LinkLayer]int)}
}

// Write appends frame with timestamp t. frame is an Ethernet frame without its FCS, or an
// InfiniBand frame from LRH to VCRC. Write does not retain frame.
func (w *Writer) Write(t time.Time, link hw.LinkLayer, frame []byte) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil {
		w.err = w.write(t, link, frame)
	}
	return w.err
}

// Close flushes the file. It does not close the underlying writer.
func (w *Writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil && w.file == nil {
		_, w.err = w.getOrAddInterface(hw.Ethernet)
	}
	if w.err == nil {
		w.err = w.file.Flush()
	}
	if w.err != nil && !errors.Is(w.err, hw.ErrClosed) {
		return w.err
	}
	w.err = hw.ErrClosed
	return nil
}

func (w *Writer) write(t time.Time, link hw.LinkLayer, frame []byte) error {
	index, err := w.getOrAddInterface(link)
	if err != nil {
		return err
	}
	if link == hw.InfiniBand {
		w.erf = appendERF(w.erf[:0], t, frame)
		frame = w.erf
	}
	info := gopacket.CaptureInfo{Timestamp: t, CaptureLength: len(frame), Length: len(frame), InterfaceIndex: index}
	return w.file.WritePacket(info, frame)
}

func (w *Writer) getOrAddInterface(link hw.LinkLayer) (index int, err error) {
	if index, ok := w.interfaces[link]; ok {
		return index, nil
	}
	linkType, ok := linkTypes[link]
	if !ok {
		return 0, fmt.Errorf("%w: link layer is %v, expected InfiniBand or Ethernet", hw.ErrInvalid, link)
	}
	description := pcapgo.NgInterface{Name: link.String(), LinkType: linkType}
	if w.file == nil {
		options := pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "dpeng"}}
		w.file, err = pcapgo.NewNgWriterInterface(w.out, description, options)
	} else {
		index, err = w.file.AddInterface(description)
	}
	w.interfaces[link] = index
	return index, err
}
