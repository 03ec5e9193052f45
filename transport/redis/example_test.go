package redis_test

import (
	"fmt"

	"github.com/postrider/postrider/transport/redis"
)

// The URL is checked at once, though the server need not be up.
func ExampleNewSource() {
	config := redis.SourceConfig{Group: "reporting", Topics: []string{"ticket"}}
	for _, url := range []string{"redis://localhost/0?claim_after=1m", "redis://localhost/0?subscriptions=0"} {
		_, err := redis.NewSource(url, config)
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// redis: the URL parameter subscriptions must be a whole number from 1 to 256
}
