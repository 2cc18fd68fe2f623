# Two replicas of Weir behind a load balancer. Push the image to your registry, and put its name below. Then run:
#
#   kubectl create secret generic weir \
#     --from-literal=WEIR_SECRET="$(openssl rand -hex 32)" --from-literal=WEIR_ADMIN_TOKEN="$(openssl rand -hex 32)"
#   kubectl apply -k examples/kubernetes
resources: [deployment.yaml, service.yaml]
images:
  - { name: weir, newName: registry.example.com/weir, newTag: latest }
configMapGenerator:
  # The name stays the same after an edit, so that the running pods reload the file and are not replaced.
  - { name: weir, files: [weir.yaml], options: { disableNameSuffixHash: true } }
