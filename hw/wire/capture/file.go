package capture

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

// Errors returned by [NewReader] and [Reader.Next].
var (
	ErrNotCapture = errors.New("not a pcap or pcapng capture")
	ErrTruncated  = errors.New("the capture is truncated")
	ErrCorrupt    = errors.New("the capture is corrupt")
)

// maxRecordSize limits a pcap record, regardless of the file's snap length. It exceeds the
// largest GSO or GRO packet on Linux.
const maxRecordSize = 1 << 20

const (
	gzipMagic   = "\x1f\x8b"
	pcapngMagic = "\n\r\r\n"
)

// A record is one captured frame. data is valid until the next record is read.
type record struct {
	time     time.Time
	linkType layers.LinkType
	data     []byte
}

// A file reads records from a pcap or pcapng file.
type file struct {
	gopacket.ZeroCopyPacketDataSource
	linkType     layers.LinkType // pcap only; pcapng has one per interface
	decompressor *gzipReader     // nil unless the file is gzipped
}

// A gzipReader records whether its stream was truncated. pcapgo reports a truncation that
// falls between two blocks as a normal end of file.
type gzipReader struct {
	*gzip.Reader
	truncated bool
}

func (u *gzipReader) Read(b []byte) (int, error) {
	n, err := u.Reader.Read(b)
	u.truncated = u.truncated || errors.Is(err, io.ErrUnexpectedEOF)
	return n, err
}

func openFile(in io.Reader) (f file, err error) {
	r := bufio.NewReader(in)
	if hasMagic(r, gzipMagic) {
		unzipped, err := gzip.NewReader(r)
		if err != nil {
			return file{}, fmt.Errorf("%w: %w", ErrNotCapture, err)
		}
		f.decompressor = &gzipReader{Reader: unzipped}
		r = bufio.NewReader(f.decompressor)
	}
	switch _, err := r.Peek(1); {
	case errors.Is(err, io.EOF):
		return file{}, fmt.Errorf("%w: the file is empty", ErrNotCapture)
	case err != nil:
		return file{}, err
	case hasMagic(r, pcapngMagic):
		ng, err := openPcapng(r)
		if err != nil {
			return file{}, fmt.Errorf("%w: %w", ErrNotCapture, err)
		}
		return file{ng, 0, f.decompressor}, nil
	}
	pcap, err := pcapgo.NewReader(r)
	if err != nil {
		return file{}, fmt.Errorf("%w: create one with 'tcpdump -w', or convert another format with editcap", ErrNotCapture)
	}
	pcap.SetSnaplen(maxRecordSize)
	return file{pcap, pcap.LinkType(), f.decompressor}, nil
}

func hasMagic(r *bufio.Reader, magic string) bool {
	b, _ := r.Peek(len(magic)) // The next read returns the same error.
	return string(b) == magic
}

// readRecord returns the next record, or io.EOF after the last complete one.
func (f file) readRecord() (record, error) {
	data, info, err := f.ZeroCopyReadPacketData()
	switch {
	case errors.Is(err, io.EOF) && info.CaptureLength == 0 && (f.decompressor == nil || !f.decompressor.truncated):
		return record{}, io.EOF
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return record{}, ErrTruncated
	case err != nil:
		return record{}, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	r := record{info.Timestamp, f.linkType, data}
	if len(info.AncillaryData) > 0 {
		r.linkType, _ = info.AncillaryData[0].(layers.LinkType)
	}
	return r, nil
}
