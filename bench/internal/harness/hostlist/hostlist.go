// Package hostlist parses the list of hosts of a multi-host test, and finds the local
// host in it. Every host gets the same list, so an index identifies a host to its peers.
package hostlist

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/dpeng/dpeng/internal/textfile"
)

const (
	// MaxHosts is the maximum length of a list.
	MaxHosts = 4096
	// DefaultPort is the TCP port of a host whose entry has none.
	DefaultPort = 18516

	// minListPort distinguishes HOST:PORT from the HOST:SLOTS of an MPI host file.
	minListPort = 1024
	maxFileSize = 64 << 20
)

var errTooManyHosts = fmt.Errorf("more peers than the limit of %d", MaxHosts)

// A Host is one entry of a list. Entries may share a name if their ports differ.
type Host struct {
	Name string // a DNS name or an IP address
	Port uint16 // the TCP port of the control channel
}

// String returns the entry in the syntax of [ParseHost], without the port if that is
// DefaultPort.
func (h Host) String() string {
	if h.Port == DefaultPort {
		return h.Name
	}
	return h.Address()
}

// Address returns the address for [net.Dial].
func (h Host) Address() string { return net.JoinHostPort(h.Name, strconv.Itoa(int(h.Port))) }

// Format returns the String of each host.
func Format(hosts []Host) []string {
	entries := make([]string, len(hosts))
	for i, host := range hosts {
		entries[i] = host.String()
	}
	return entries
}

// Load is [Parse], except that a list of the form @FILE is read from that file.
func Load(list string, defaultPort uint16) ([]Host, error) {
	path, isFile := strings.CutPrefix(list, "@")
	if !isFile {
		return Parse(list, defaultPort)
	}
	return textfile.Parse(path, func(r io.Reader) ([]Host, error) {
		text, err := textfile.ReadAll(r, maxFileSize)
		if err != nil {
			return nil, err
		}
		return Parse(string(text), defaultPort)
	})
}

var (
	entrySyntax = regexp.MustCompile(`(?:\[[^\]]*\]|[^,\s\p{Z}])+`)
	rangeSyntax = regexp.MustCompile(`\[([\d,-]+)\]`)
	nameSyntax  = regexp.MustCompile(`^\w[\w.-]{0,252}$`)
	dottedQuad  = regexp.MustCompile(`^[\d.]+$`)
)

// Parse parses HOST or HOST:PORT entries separated by commas, spaces or newlines. An
// entry may contain Slurm ranges, such as node[01-16,20]. As in an MPI host file,
// # starts a comment, and KEY=VALUE and repeated hosts are ignored. An entry without a
// port gets defaultPort, or DefaultPort if that is 0.
func Parse(text string, defaultPort uint16) (hosts []Host, err error) {
	seen := map[Host]bool{}
	add := func(entry string) error {
		host, err := parseEntry(entry, cmp.Or(defaultPort, DefaultPort), minListPort)
		switch {
		case err != nil || seen[host]:
			return err
		case len(hosts) == MaxHosts:
			return errTooManyHosts
		}
		seen[host], hosts = true, append(hosts, host)
		return nil
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n")
	for i, line := range lines {
		line, _, _ = strings.Cut(line, "#")
		for _, entry := range entrySyntax.FindAllString(line, -1) {
			if strings.Contains(entry, "=") {
				continue
			}
			if err = expandRanges(entry, new(MaxHosts), add); err != nil && len(lines) > 1 {
				return nil, fmt.Errorf("line %d: %w", i+1, err)
			} else if err != nil {
				return nil, err
			}
		}
	}
	if hosts == nil {
		return nil, errors.New("the list of peers is empty")
	}
	return hosts, nil
}

// expandRanges calls add with each expansion of the ranges in entry. It decrements
// *remaining for each, and fails below zero.
func expandRanges(entry string, remaining *int, add func(string) error) error {
	match := rangeSyntax.FindStringSubmatchIndex(entry)
	if match == nil || len(entry) > 64<<10 {
		if *remaining--; *remaining < 0 {
			return errTooManyHosts
		}
		return add(entry)
	}
	for part := range strings.SplitSeq(entry[match[2]:match[3]], ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 32)
		last, err2 := strconv.ParseUint(to, 10, 32)
		if err1 != nil || err2 != nil || last < first {
			return fmt.Errorf("%.60q: %.20q is not a range such as 01-16", entry, part)
		}
		for n := first; n <= last; n++ {
			if err := expandRanges(fmt.Sprintf("%s%0*d%s", entry[:match[0]], len(from), n, entry[match[1]:]), remaining, add); err != nil {
				return err
			}
		}
	}
	return nil
}

// ParseHost parses one HOST or HOST:PORT, without ranges.
func ParseHost(entry string) (Host, error) { return parseEntry(entry, DefaultPort, 1) }

func parseEntry(entry string, defaultPort uint16, minPort uint64) (Host, error) {
	host := Host{entry, defaultPort}
	if name, portText, err := net.SplitHostPort(entry); err == nil {
		port, err := strconv.ParseUint(portText, 10, 16)
		if err != nil || port < minPort {
			return host, fmt.Errorf("%.60q: expected a TCP port from %d to 65535 after the colon, not a slot count", entry, minPort)
		}
		host = Host{name, uint16(port)}
	}
	if addr, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(host.Name, "["), "]")); err == nil {
		if host.Name = addr.Unmap().String(); addr.IsUnspecified() || addr.IsMulticast() {
			return host, fmt.Errorf("%v is not a unicast address", addr)
		}
		return host, nil
	}
	if !nameSyntax.MatchString(host.Name) || dottedQuad.MatchString(host.Name) {
		return host, fmt.Errorf("%.60q is not a host name or address; to read a file, write @FILE", entry)
	}
	host.Name = strings.ToLower(host.Name)
	return host, nil
}
