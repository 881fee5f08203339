package blocking_test

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
)

// A server sends a region's descriptor to its client, which then accesses the region
// without involving the server.
func Example() {
	ctx := context.Background()
	e := must(engine.Open(engine.Config{}))
	defer func() { _ = e.Close(ctx) }() // This closes every object of the engine.

	listener := must(blocking.Listen(e, ":0"))
	go func() {
		store := must(e.Alloc(4096, hw.FullAccess))
		_ = must(listener.Accept(ctx)).Send(ctx, must(blocking.RegionOf(store).MarshalBinary()))
	}()

	conn := must(blocking.Dial(ctx, e, fmt.Sprint("localhost:", listener.Addr().Port())))
	var store blocking.Region
	message := make([]byte, blocking.RegionSize)
	must(conn.Recv(ctx, message))
	fmt.Println("region:", store.UnmarshalBinary(message), store.Len)

	local := must(e.Alloc(64, hw.LocalWrite))
	n := copy(local.Bytes(), "written with no copy\n")
	fmt.Println("write:", conn.Write(ctx, local.SGE(0, n), store.Add(8)))
	must(io.Copy(os.Stdout, io.NewSectionReader(conn.Memory(ctx, store), 8, int64(n))))

	must(conn.FetchAdd(ctx, store.Remote, 7))
	fmt.Println("counter:", must(conn.FetchAdd(ctx, store.Remote, 0)))
	// Output:
	// region: <nil> 4096
	// write: <nil>
	// written with no copy
	// counter: 7
}

// must replaces a real program's error handling.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
