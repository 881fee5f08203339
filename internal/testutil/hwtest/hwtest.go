// Package hwtest is the conformance suite for implementations of [hw.Device]. Every device,
// link and ring format runs the same tests, which use only the interfaces of package hw.
//
// Most tests describe their traffic as a table of transfers. newBatch converts the transfers
// to work requests, and applies them to a model copy of each region. After the requests
// complete, every byte of every region must equal its model, which detects a stray write at
// any offset.
//
// A device may switch a region to a faster path after it has been used for a while. Data and
// error tests therefore run twice: cold, on new regions, and warm.
package hwtest

import (
	"hash/crc32"
	"testing"

	"github.com/dpeng/dpeng/hw"
)

// A Target is a kind of device to test.
type Target struct {
	// Name is "shm", "udp", "eth", "rxe" or, for any other kernel device, "adapter". It
	// selects the optional capabilities and the quirks.
	Name string
	// Open returns two new devices that reach each other through the default GID of port 1,
	// with no router between them. The suite closes them.
	Open func(testing.TB) (a, b hw.Device)
	// Sample, if above 1, runs about one in Sample tests, selected by a hash of the name. The
	// addressing tests, where links differ most, and a few short groups always run.
	Sample uint32
}

const allCaps = hw.CapUC | hw.CapUD | hw.CapSRQ | hw.CapAtomic | hw.CapInvalidate | hw.CapSQD | hw.CapMulticast |
	hw.CapSpecialQPs | hw.CapChecksums

// optionalCaps lists the capabilities whose absence skips a test instead of failing it.
var optionalCaps = map[string]hw.Caps{
	"shm":     hw.CapMulticast,
	"udp":     0,
	"eth":     0,
	"rxe":     hw.CapInvalidate | hw.CapSQD | hw.CapSpecialQPs | hw.CapChecksums,
	"adapter": allCaps,
}

// Run runs the suite as subtests of t. It counts the process's descriptors and
// allocations, so no other test may run in parallel.
func Run(t *testing.T, target Target) {
	t.Helper()
	if _, ok := optionalCaps[target.Name]; !ok {
		t.Fatalf("unknown kind of device %q", target.Name)
	}
	for _, group := range []struct {
		name string
		run  func(suite)
	}{
		{"Device", unsampled(testDevice)},
		{"Limits", testLimits},
		{"Sizes", testSizes},
		{"SGLists", testSGLists},
		{"Flags", testFlags},
		{"Order", testOrder},
		{"Loopback", testLoopback},
		{"Atomics", testAtomics},
		{"Datagrams", unsampled(testDatagrams)},
		{"Addresses", unsampled(testAddresses)},
		{"Multicast", unsampled(testMulticast)},
		{"Checksums", unsampled(testChecksums)},
		{"SpecialQPs", unsampled(testSpecialQPs)},
		{"SRQ", testSRQ},
		{"Arming", testArming},
		{"Wraparound", testWraparound},
		{"QueueFull", testQueueFull},
		{"RejectedPosts", testRejectedPosts},
		{"Faults", testFaults},
		{"Retries", testRetries},
		{"Transitions", testTransitions},
		{"States", testStates},
		{"Regions", testRegions},
		{"CheckSGE", unsampled(testCheckSGE)},
		{"QPErr", unsampled(testQPErr)},
		{"RevokeAccess", testRevokeAccess},
		{"DetachBuffers", testDetachBuffers},
		{"Close", testClose},
		{"Races", testRaces},
		{"Allocations", testAllocations},
		{"Random", testRandom},
	} {
		t.Run(group.name, func(t *testing.T) { group.run(suite{t, target}) })
	}
}

// A suite is a group of tests of one target.
type suite struct {
	t      *testing.T
	target Target
}

// unsampled exempts a group from sampling.
func unsampled(group func(suite)) func(suite) {
	return func(s suite) {
		s.target.Sample = 1
		group(s)
	}
}

// test runs fn as a subtest with its own devices.
func (s suite) test(name string, fn func(*fixture)) {
	if n := s.target.Sample; n > 1 && crc32.ChecksumIEEE([]byte(s.t.Name()+name))%n != 0 {
		return
	}
	s.t.Run(name, func(t *testing.T) { fn(newFixture(t, s.target)) })
}

// testEachType runs fn as a subtest for each type of QP.
func (s suite) testEachType(name string, fn func(*fixture, hw.QPType)) {
	for _, typ := range qpTypes {
		s.test(name+"/"+typ.String(), func(f *fixture) { fn(f, typ) })
	}
}

// testColdAndWarm runs fn as two subtests. In the second, [conn.allocateRegions] warms up the
// regions that it creates.
func (s suite) testColdAndWarm(name string, fn func(*fixture)) {
	s.test(name+"/cold", fn)
	s.test(name+"/warm", func(f *fixture) {
		f.warm = true
		fn(f)
	})
}
