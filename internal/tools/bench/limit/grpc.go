package limit

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// ServeEmptyCalls answers EmptyCalls on l until stop is called.
func ServeEmptyCalls(l net.Listener) (stop func()) {
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(l) }() // a failure shows at the caller's end
	return server.Stop
}

// EmptyCalls times count gRPC round trips to address, one after another.
func EmptyCalls(ctx context.Context, address string, count int) ([]time.Duration, error) {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	client := grpc_health_v1.NewHealthClient(conn)
	times := make([]time.Duration, count)
	for i := range times {
		began := time.Now()
		if _, err := client.Check(ctx, &grpc_health_v1.HealthCheckRequest{}); err != nil {
			return nil, err
		}
		times[i] = time.Since(began)
	}
	return times, nil
}
