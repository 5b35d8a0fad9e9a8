package gate_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

func Example() {
	// A transport listens, and puts both the listener's address and the key in its own address.
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	key := gate.NewKey()
	server := gate.Serve(l, key, func(c net.Conn) { fmt.Fprint(c, "the cache") })
	defer server.Close()

	// A peer that was given that address is served.
	conn, err := key.Dial(context.Background(), "tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	served, err := io.ReadAll(conn)
	fmt.Println(string(served), err)

	// Someone who only found the port is not.
	_, err = gate.NewKey().Dial(context.Background(), "tcp", l.Addr().String())
	fmt.Println(errors.Is(err, gate.ErrWrongKey))
	// Output:
	// the cache <nil>
	// true
}
