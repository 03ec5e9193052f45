package testdb

import (
	"flag"
	"fmt"
	"os"
	"strings"
)

// ExamplesNeed is [Missing] for a package's examples, which cannot skip
// themselves. TestMain calls it with the results of looking for the server's program.
func ExamplesNeed(_ string, missing error) {
	if missing != nil && os.Getenv(RequireVariable) == "" {
		flag.Parse()
		fmt.Println("skipping the examples: no server:", missing)
		_ = flag.Set("test.skip", strings.TrimSuffix("^Example|"+flag.Lookup("test.skip").Value.String(), "|"))
	}
}
