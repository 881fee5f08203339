package hw_test

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// A program writes to remote memory, and polls for the completion itself.
func Example() {
	dev := must(engine.OpenDevice(engine.Config{}))
	defer func() { fmt.Println("closed:", dev.Close()) }()

	pd, completions := must(dev.NewPD()), must(dev.NewCQ(16))
	source, target := must(pd.Alloc(64, 0)), must(pd.Alloc(64, hw.LocalWrite|hw.RemoteWrite))
	client := must(pd.NewQP(hw.QPConfig{SendCQ: completions}))
	server := must(pd.NewQP(hw.QPConfig{SendCQ: completions}))

	near, far := must(hw.NewEndpoint(dev, client, 1, 0)), must(hw.NewEndpoint(dev, server, 1, 0))
	if err := errors.Join(hw.Connect(client, hw.NewQPAttr(near, far)), hw.Connect(server, hw.NewQPAttr(far, near))); err != nil {
		panic(err)
	}

	n := copy(source.Bytes(), "hello, RDMA")
	must(client.PostSend([]hw.SendWR{{ID: 7, Op: hw.OpWrite, SGL: []hw.SGE{source.SGE(0, n)}, Remote: target.Remote()}}))

	var polled [1]hw.Completion
	for must(completions.Poll(polled[:])) == 0 {
		runtime.Gosched()
	}
	c := polled[0]
	fmt.Printf("%v %d: %v, %q\n", c.Op, c.ID, c.Status, target.Bytes()[:c.Len])
	// Output:
	// write 7: success, "hello, RDMA"
	// closed: <nil>
}

// must stands in for a program's own handling of errors.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
