package driver

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// Ports is the part of a device that a Transition queries.
type Ports interface {
	// PortInfo returns a port's state. The caller does not change it.
	PortInfo(port int) (hw.PortInfo, error)
	// CheckPath returns an error if port cannot use path.
	CheckPath(port int, path hw.Path) error
}

// A Transition is a change of a QP's state.
type Transition struct {
	Type        hw.QPType
	From, To    hw.State
	Ports       Ports
	MaxRDAtomic int // the device's MaxRDAtomic
}

// transitions lists, for each state, the states to which Modify may move a QP.
var transitions = [...][]hw.State{
	hw.StateReset: {hw.StateReset, hw.StateInit},
	hw.StateInit:  {hw.StateReset, hw.StateError, hw.StateInit, hw.StateRTR},
	hw.StateRTR:   {hw.StateReset, hw.StateError, hw.StateRTS},
	hw.StateRTS:   {hw.StateReset, hw.StateError, hw.StateRTS, hw.StateSQD},
	hw.StateSQD:   {hw.StateReset, hw.StateError, hw.StateRTS, hw.StateSQD},
	hw.StateSQE:   {hw.StateReset, hw.StateError, hw.StateRTS},
	hw.StateError: {hw.StateReset, hw.StateError},
}

func isValidTransition(from, to hw.State) bool {
	return int(from) < len(transitions) && slices.Contains(transitions[from], to)
}

// Apply returns the QP's attributes after the transition: current, with the fields of given
// that the transition reads. It fails if the transition or one of those fields is invalid.
func (t Transition) Apply(current, given hw.QPAttr) (next hw.QPAttr, err error) {
	switch next = current; {
	case !isValidTransition(t.From, t.To):
		err = fmt.Errorf("%w: a QP cannot go from %v to %v", hw.ErrState, t.From, t.To)
	case t.To == hw.StateReset:
		next = hw.QPAttr{}
	case t.To == hw.StateInit:
		err = t.toInit(&next, &given)
	case t.To == hw.StateRTR:
		err = t.toRTR(&next, &given)
	case t.To == hw.StateRTS && t.From == hw.StateRTR:
		err = t.toRTS(&next, &given)
	}
	return next, err
}

func (t Transition) toInit(next, given *hw.QPAttr) error {
	port, err := t.Ports.PortInfo(given.Port)
	if err != nil {
		return err
	}
	next.Port, next.PKeyIndex, next.Access, next.QKey = given.Port, given.PKeyIndex, given.Access, given.QKey
	return cmp.Or(checkAccess(next.Access), CheckPKey(&port, next.PKeyIndex))
}

func (t Transition) toRTR(next, given *hw.QPAttr) error {
	port, err := t.Ports.PortInfo(next.Port)
	if err != nil {
		return err
	}
	if !t.Type.IsDatagram() {
		next.Path, next.MTU, next.DestQPN, next.RecvPSN = given.Path, given.MTU, given.DestQPN, given.RecvPSN
		err = cmp.Or(
			t.Ports.CheckPath(next.Port, next.Path),
			checkMTU(next.MTU, port.MTU),
			checkRange("DestQPN", next.DestQPN, 1<<24-1),
			checkRange("RecvPSN", next.RecvPSN, 1<<24-1))
	}
	if t.Type == hw.RC {
		next.ResponderResources, next.RNRDelay = given.ResponderResources, given.RNRDelay
		err = cmp.Or(err,
			t.checkRDAtomic("ResponderResources", next.ResponderResources),
			checkRange("RNRDelay", next.RNRDelay, ibproto.MaxRNRDelay))
	}
	return cmp.Or(err, CheckPKey(&port, next.PKeyIndex)) // The P_Key may have been unregistered since INIT.
}

func (t Transition) toRTS(next, given *hw.QPAttr) error {
	next.SendPSN = given.SendPSN
	if t.Type == hw.RC {
		next.InitiatorDepth, next.Timeout = given.InitiatorDepth, given.Timeout
		next.Retries, next.RNRRetries = given.Retries, given.RNRRetries
	}
	return cmp.Or(
		checkRange("SendPSN", next.SendPSN, 1<<24-1),
		t.checkRDAtomic("InitiatorDepth", next.InitiatorDepth),
		checkRange("Timeout", next.Timeout, ibproto.MaxTimeout),
		checkRange("Retries", next.Retries, 7),
		checkRange("RNRRetries", next.RNRRetries, hw.RNRForever))
}

// CheckPath checks the fields of path that all link types share.
func CheckPath(port *hw.PortInfo, path hw.Path) error {
	switch {
	case path.SL > 15:
		return fmt.Errorf("%w: service level %d, expected 0 to 15", hw.ErrInvalid, path.SL)
	case path.FlowLabel >= 1<<20:
		return fmt.Errorf("%w: flow label %#x has more than 20 bits", hw.ErrInvalid, path.FlowLabel)
	case path.Global && int(path.GIDIndex) >= len(port.GIDs):
		return fmt.Errorf("%w: GID index %d: the port has indexes 0 to %d", hw.ErrInvalid, path.GIDIndex, len(port.GIDs)-1)
	}
	return nil
}

// CheckPKey checks that a port has a P_Key at an index.
func CheckPKey(port *hw.PortInfo, index uint16) error {
	if int(index) >= len(port.PKeys) || port.PKeys[index] == 0 {
		return fmt.Errorf("%w: PKeyIndex %d: the port has no P_Key there", hw.ErrInvalid, index)
	}
	return nil
}

// CheckJoin returns an error if a QP of type typ with attr cannot join group.
func CheckJoin(typ hw.QPType, attr *hw.QPAttr, group hw.GID) error {
	switch {
	case typ != hw.UD || !ibproto.IsMulticast(group):
		return fmt.Errorf("%w: joining requires a UD QP and a multicast GID, not %v and %v", hw.ErrInvalid, typ, group)
	case attr.Port == 0:
		return fmt.Errorf("%w: a QP in RESET has no port to join a group on", hw.ErrState)
	}
	return nil
}

func checkRange[T ~int | ~int64 | ~uint32](name string, v, maxValue T) error {
	if v < 0 || v > maxValue {
		return fmt.Errorf("%w: %s is %v, expected 0 to %v", hw.ErrInvalid, name, v, maxValue)
	}
	return nil
}

func (t Transition) checkRDAtomic(name string, n int) error {
	if n > t.MaxRDAtomic {
		return fmt.Errorf("%w: %s is %d, and the device supports at most %d", hw.ErrLimit, name, n, t.MaxRDAtomic)
	}
	return checkRange(name, n, t.MaxRDAtomic)
}

func checkMTU(mtu, active hw.MTU) error {
	if !mtu.Valid() || mtu > active {
		return fmt.Errorf("%w: MTU is %d, expected a power of two from 256 to the port's %d", hw.ErrInvalid, mtu, active)
	}
	return nil
}
