topology: clos
hosts_per_leaf: 8
oversubscription: 2
link_gbps: 400
transport: dcqcn
