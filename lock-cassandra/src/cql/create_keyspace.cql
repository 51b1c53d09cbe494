CREATE KEYSPACE IF NOT EXISTS {keyspace}
    WITH replication = {'class': 'NetworkTopologyStrategy', {replication}};
