# WordPress on Apache, which listens on port 3000 and runs PHP. `public` stands for Apache's DocumentRoot.
# In wp-config.php, set $_SERVER['HTTPS'] to 'on' when HTTP_X_FORWARDED_PROTO is 'https'.
# Use your own host name. Remove `acme.directory` after a successful test.
listen:
  - { address: 0.0.0.0:443, tls: acme }
  - { address: 0.0.0.0:80, redirect_to_https: true }
acme:
  hosts: example.com
  agree_to_terms: true
  directory: staging
admin: { listen: 127.0.0.1:9090 }
state_dir: state

upstreams:
  apache: { servers: http://127.0.0.1:3000, max_in_flight: auto, fair: visitor }

max_body: 64MiB
compress: true

routes:
  - { name: xmlrpc, path: /xmlrpc.php/*, deny: 403 }
  - { name: uploaded-scripts, path_regex: '^/wp-content/uploads/.*\.(php|phtml|phar)', deny: 403 }
  - name: login
    path: /wp-login.php/*
    methods: POST
    login:
      account: form.log
      success: { status: 302, cookie: "wordpress_logged_in_*" }
      when: { form.log: "*" }
  # Weir does not read .htaccess. If a plugin protects a folder that way, add a route for it without `files` above this one.
  - name: assets
    path: [/wp-content/*, /wp-includes/*]
    files: public
    upstream: apache
  - { name: site }
