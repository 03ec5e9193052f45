package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/postrider/postrider/contracttest"
)

// benchContract times real tests, each as a whole process, because a matrix needs a *testing.T.
func benchContract(l *lab) {
	for _, c := range []struct{ work, pkg, test string }{
		{"A contract test with its matrix, SQLite, 1 event", "contracttest", "TestContractOrdersToBilling"},
		{"The help desk's contract matrix, SQLite, 13 events", "reporting", "TestContractDeliveryMatrix/sqlite"},
	} {
		program := filepath.Join(l.tempDir(), "contract.test")
		if output, err := exec.CommandContext(l.ctx, "go", "test", "-c", "-vet=off", "-o", program, "github.com/postrider/postrider/"+c.pkg).CombinedOutput(); err != nil {
			must(fmt.Errorf("build the tests of %s: %w: %s", c.pkg, err, output))
		}
		l.report(c.work, " ms", atMost(1000), l.medians(func() float64 {
			test := exec.CommandContext(l.ctx, program, "-test.v", "-test.run", c.test)
			test.Env = append(os.Environ(), contracttest.PostgresVariable+"=")
			began := time.Now()
			if output, err := test.CombinedOutput(); err != nil || !bytes.Contains(output, []byte("--- PASS: "+c.test+" ")) {
				must(fmt.Errorf("%s did not pass: %s", c.test, output))
			}
			return milliseconds(time.Since(began))
		})...)
	}
}
