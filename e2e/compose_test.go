package e2e_test

import (
	"database/sql"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	compose "github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/graph"
	"github.com/compose-spec/compose-go/v2/types"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
)

const postgresPassword = "p@ss/word of #postgres"

var secrets = []string{"POSTGRES_PASSWORD=" + postgresPassword, "HELPDESK_TOKENS=acme=" + e2e.Tokens["acme"], "ARCHIVE_TOKEN=" + e2e.ArchiveToken}

func loadCompose(t *testing.T, env []string, profiles ...string) (*types.Project, error) {
	t.Helper()
	options, err := compose.NewProjectOptions([]string{"../docker-compose.yml"}, compose.WithEnv(env), compose.WithProfiles(profiles))
	require.NoError(t, err)
	return options.LoadProject(t.Context())
}

func TestComposeFileIsValidAndStaysOnLoopback(t *testing.T) {
	project, err := loadCompose(t, secrets)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{"postgres", "nats", "tickets", "relay-a", "relay-b", "reporting"}, project.ServiceNames())
	require.NoError(t, graph.CheckCycle(project))

	project, err = loadCompose(t, secrets, "kafka", "rabbitmq", "redis")
	require.NoError(t, err)
	require.Len(t, project.Services, 9)
	for name, service := range project.Services {
		require.NotEmpty(t, service.HealthCheck.Test, name)
		for _, port := range service.Ports {
			require.Equal(t, "127.0.0.1", port.HostIP, name)
		}
		if service.Build != nil {
			require.FileExists(t, filepath.Join(service.Build.Context, service.Build.Dockerfile))
		}
	}
}

func TestComposeFileHasNoDefaultSecrets(t *testing.T) {
	for i, secret := range secrets {
		name, _, _ := strings.Cut(secret, "=")
		_, err := loadCompose(t, slices.Delete(slices.Clone(secrets), i, i+1))
		require.ErrorContains(t, err, "set "+name)
	}
}

// Only the addresses differ from those in the file.
func TestComposeCommandsWorkAsLocalProcesses(t *testing.T) {
	project, err := loadCompose(t, secrets)
	require.NoError(t, err)
	postgres := postgresWithPassword(t, *project.Services["postgres"].Environment["POSTGRES_PASSWORD"], project.Configs["databases"].Content)
	hosts := []string{"postgres:5432", fmt.Sprint("127.0.0.1:", postgres.Port), "nats:4222", testbroker.Get(t, testbroker.NATS).Addr()}

	services := map[string]e2e.Service{}
	for _, name := range []string{"tickets", "relay-a", "relay-b", "reporting"} {
		service, address := project.Services[name], e2e.FreeAddress(t)
		port := fmt.Sprint(":", service.Ports[0].Target)
		hosts = append(hosts, name+port, address)
		local := strings.NewReplacer(append(hosts, "0.0.0.0"+port, address, "127.0.0.1"+port, address)...)
		var env []string
		for variable, value := range service.Environment {
			env = append(env, variable+"="+local.Replace(*value))
		}
		require.Contains(t, env, "POSTRIDER_LISTEN="+address, "%s must listen on the port that it publishes", name)
		services[name] = e2e.Service{Process: e2e.Start(t, env, service.Command...), Address: address}
		services[name].WaitReady(address)

		probe := strings.Fields(local.Replace(strings.Join(service.HealthCheck.Test[1:], " ")))
		require.Contains(t, probe, "http://"+address+"/readyz")
		e2e.Run(t, env, probe...)
	}

	client := e2e.Helpdesk{Tickets: services["tickets"], Reporting: services["reporting"]}.Client("acme")
	require.NoError(t, client.Drive(t.Context(), 9))
	require.Equal(t, 9, client.Check(t))

	services["relay-a"].Kill()
	require.NoError(t, client.Drive(t.Context(), 9))
	require.Equal(t, 18, client.Check(t))

	delete(services, "relay-a")
	for _, name := range slices.Sorted(maps.Keys(services)) {
		services[name].Stop()
		for _, unwanted := range []string{"is not a setting", "level=ERROR", postgresPassword, e2e.Tokens["acme"], e2e.ArchiveToken} {
			require.NotContains(t, services[name].Output(), unwanted, name)
		}
	}
}

// postgresWithPassword does what the image does on its first start.
func postgresWithPassword(t *testing.T, password, script string) *testdb.Server {
	t.Helper()
	server := testdb.OwnServer(t, "fsync=off")
	db, err := sql.Open("postgres", server.URL("postgres"))
	require.NoError(t, err)
	for statement := range strings.SplitSeq(script+"ALTER USER postgres PASSWORD '"+password+"'", ";") {
		_, err := db.Exec(statement)
		require.NoError(t, err)
	}
	require.NoError(t, db.Close())
	server.Stop()
	require.NoError(t, os.WriteFile(filepath.Join(server.Data, "pg_hba.conf"),
		[]byte("host postgres all 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"), 0o600))
	require.NoError(t, server.Start())
	return server
}
